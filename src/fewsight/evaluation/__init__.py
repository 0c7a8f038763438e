"""Test-set metrics, confidence intervals, external validation and site calibration."""
