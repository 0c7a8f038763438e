"""Normalisation of names, ids and findings as people type them."""
