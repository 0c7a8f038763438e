"""Holdout splits, cross-validation folds and the split history."""
