"""Label sheet readers, column detection and label values."""
