"""Downloads of public datasets into directories that `fewsight init` can read."""
