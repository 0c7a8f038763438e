"""Fast, exact CPU kernels for convolutions and linear layers."""
