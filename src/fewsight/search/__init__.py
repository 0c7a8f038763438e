"""Hyperparameter search, run locally or on Ray, and checkpoint selection."""
