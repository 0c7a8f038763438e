"""Inference with an exported model. It does not import PyTorch."""
