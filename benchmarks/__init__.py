"""Benchmarks of fewsight against peer libraries. Each ends with one line of JSON."""
