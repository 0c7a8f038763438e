import torch

from fewsight.features.augment import simulate_wide_scan


def test_wide_scan_keeps_lesion_and_central_layers():
    scan = torch.zeros(1, 224, 224, 3)
    scan[:, 100:140] = 100
    scan[:, 110:118, 60:70] = 255
    views = [simulate_wide_scan(scan, seed)[0, ..., 0] for seed in range(30)]
    assert all(view.max() > 200 and view[125, 80:144].min() > 99 for view in views)
    cup_count = sum(bool(view[125].min() < 1) for view in views)
    assert 10 < cup_count < 28
    assert torch.equal(views[3], simulate_wide_scan(scan, 3)[0, ..., 0])
