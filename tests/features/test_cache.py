import shutil

import pytest
import torch

from fewsight.features import cache


@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_batches_from_memory_and_disk_are_equal(fits_in_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_MEMORY_BYTES", 1000 if fits_in_memory else 20)
    tensor_cache = cache.TensorCache(tmp_path, "test", 2, [3], torch.float32)
    tensors = torch.arange(24.0).view(4, 2, 3)
    for key, parts in enumerate(tensors):
        tensor_cache.write_entry(str(key), parts)
    for indices, part_index in [([0, 1], 0), ([1, 3, 1], 1), ([2, 0], 0), ([0, 1], 0)]:
        batch = tensor_cache.read_batch(list(map(str, indices)), part_index)
        assert torch.equal(batch, tensors[indices, part_index])
        batch.zero_()
    shutil.rmtree(tensor_cache.directory)
    if fits_in_memory:
        assert torch.equal(tensor_cache.read_batch(["3"], 1), tensors[3:, 1])
    else:
        with pytest.raises(FileNotFoundError):
            tensor_cache.read_batch(["3"], 1)
