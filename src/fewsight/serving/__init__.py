"""The HTTP prediction server. It does not import PyTorch."""
