"""An index of patient groups by class, in a seeded order.

A group is a set of cases that must stay in one split. The order comes from a hash of the seed and
the patient id, so it depends on neither the location of the files nor their listing order.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from fewsight.dataset.case import Case
from fewsight.files import compute_json_digest
from fewsight.text.names import normalize_name

MIN_TRAIN_GROUPS = 2  # per class, so that one can be used for validation and one for training


class GroupIndex:
    """The groups among `cases`, ordered by a hash that is salted with `seed`.

    Attributes:
        class_counts: For each group, the number of cases per class.
        sort_keys: For each group, its hash.
        groups_by_class: For each class, its groups in hash order. The rarest class is first,
            because it is the most constrained.
    """

    def __init__(self, cases: Iterable[Case], *seed: object) -> None:
        self.class_counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.sort_keys: dict[str, str] = {}
        for case in cases:
            self.class_counts[case.group].update(case.strata)
            sort_key = compute_json_digest([*seed, normalize_name(case.patient)])
            self.sort_keys[case.group] = min(sort_key, self.sort_keys.get(case.group, sort_key))
        groups_by_class: dict[str, list[str]] = defaultdict(list)
        for group in sorted(self.sort_keys, key=self.sort_keys.__getitem__):
            for label in self.class_counts[group]:
                groups_by_class[label].append(group)
        self.groups_by_class = dict(
            sorted(groups_by_class.items(), key=lambda item: (len(item[1]), item[0]))
        )

    def can_hold_out(
        self, group: str, held_out_counts: Counter[str], min_train_groups: int
    ) -> bool:
        """Return whether holding out `group` leaves enough training groups in each of its classes.

        Args:
            group: The candidate group.
            held_out_counts: The number of groups per class that are already held out.
            min_train_groups: The number of groups per class that must remain.
        """
        return all(
            len(self.groups_by_class[label]) - held_out_counts[label] > min_train_groups
            for label in self.class_counts[group]
        )
