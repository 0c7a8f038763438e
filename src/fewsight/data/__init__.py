"""Sample data: synthetic datasets, and downloads of public ones."""
