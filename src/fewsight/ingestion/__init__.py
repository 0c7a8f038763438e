"""Conversion of image directories and label sheets to cases."""
