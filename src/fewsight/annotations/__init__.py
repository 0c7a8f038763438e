"""Labels and held-out patients that the labelling page stores."""
