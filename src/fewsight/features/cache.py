"""An on-disk tensor cache with one file per image and view, keyed by content hash."""

import logging
import shutil
from collections.abc import Sequence
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from fewsight.errors import FewsightError
from fewsight.files import compute_json_digest, write_atomically

logger = logging.getLogger(__name__)

MAX_MEMORY_BYTES = 256 * 2**20  # the tokens of about 450 images
MIN_REPORTED_BYTES = 10**8
CPU = torch.device("cpu")


class TensorCache:
    """A directory of files that each hold `part_count` tensors of one shape.

    A small study's tensors stay on their device after the first read, because threads that read
    many small files mostly wait for the GIL. A larger study's are read for each batch, since
    eviction would cost more than it saves.
    """

    def __init__(
        self,
        root: Path,
        fingerprint: object,
        part_count: int,
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> None:
        """Use the subdirectory of `root` that is specific to `fingerprint` and the layout."""
        self.directory = root / compute_json_digest([fingerprint, part_count, shape, str(dtype)])
        self._shape = shape
        self._dtype = dtype
        self._part_bytes = prod(shape) * dtype.itemsize
        self._file_bytes = part_count * self._part_bytes
        self._in_memory: dict[tuple[str, int, torch.device], Tensor] | None = {}

    def __contains__(self, key: str) -> bool:
        """Return whether a complete entry exists for `key`."""
        path = self.directory / key
        return path.exists() and path.stat().st_size == self._file_bytes

    def check_disk_space(self, file_count: int) -> None:
        """Log the disk space that a large job needs, and raise if it is not available."""
        if (required_bytes := file_count * self._file_bytes) < MIN_REPORTED_BYTES:
            return
        self.directory.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(self.directory).free
        message = (
            f"The cache needs {required_bytes / 1e9:.1f} GB of disk, "
            f"and {free_bytes / 1e9:.1f} GB is free."
        )
        if required_bytes > free_bytes:
            raise FewsightError(
                f"{message} Free some, or lower tokens.size or the number of blocks."
            )
        logger.info(message)

    def write_entry(self, key: str, parts: Tensor) -> None:
        """Store `parts`, of shape (part_count, *shape), under `key`."""
        with write_atomically(self.directory / key, is_durable=False) as temporary_path:
            temporary_path.write_bytes(_view_as_bytes(parts.to("cpu", self._dtype).contiguous()))

    def read_batch(
        self, keys: Sequence[str], part_index: int = 0, device: torch.device = CPU
    ) -> Tensor:
        """Return part `part_index` of each entry, with shape (len(keys), *shape)."""
        in_memory = self._in_memory  # another thread may reset the attribute
        if in_memory is None or len(in_memory) * self._part_bytes > MAX_MEMORY_BYTES:
            self._in_memory = None
            return self._read_from_disk(keys, part_index).to(device)
        for key in keys:
            if (key, part_index, device) not in in_memory:
                in_memory[key, part_index, device] = self._read_from_disk([key], part_index)[0].to(
                    device
                )
        return torch.stack([in_memory[key, part_index, device] for key in keys])

    def _read_from_disk(self, keys: Sequence[str], part_index: int) -> Tensor:
        batch = torch.empty(len(keys), *self._shape, dtype=self._dtype)
        for row, key in zip(batch, keys, strict=True):
            with (self.directory / key).open("rb", buffering=0) as file:
                file.seek(part_index * self._part_bytes)
                file.readinto(_view_as_bytes(row))
        return batch


def _view_as_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data.cast("B")
