"""Cases, datasets, data issues, patient identity and duplicate detection."""
