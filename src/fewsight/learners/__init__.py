"""Training loops, independent of tracking, hyperparameter search and file formats."""
