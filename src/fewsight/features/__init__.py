"""Pretrained weights, augmentations and the on-disk feature cache."""
