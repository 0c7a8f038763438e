"""Network definitions. This package imports only torch, timm and NumPy."""
