"""Leases on the cases that each browser tab has open, so that no two tabs get the same case."""

import time
from collections.abc import Callable, Iterable
from threading import RLock

LEASE_TIMEOUT = 150.0  # seconds; a background tab's timers may fire only once a minute


class CaseLeases:
    """A tab's lease ends when the tab replaces it, or does not renew it within the timeout."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.lock = RLock()  # held while a case is selected and then leased
        self._clock = clock
        self._leases: dict[str, tuple[float, set[int]]] = {}  # tab id -> expiry, case indices

    def set_cases(self, tab_id: str, case_indices: Iterable[int]) -> None:
        """Replace the tab's lease. An empty `case_indices` releases it."""
        with self.lock:
            self._leases[tab_id] = self._clock() + LEASE_TIMEOUT, set(case_indices)

    def get_other_tabs_cases(self, tab_id: str) -> set[int]:
        """Return the indices of the cases that are leased to any tab but `tab_id`."""
        with self.lock:
            now = self._clock()
            self._leases = {key: lease for key, lease in self._leases.items() if lease[0] > now}
            other_leases = (lease for key, lease in self._leases.items() if key != tab_id)
            return {index for _, case_indices in other_leases for index in case_indices}
