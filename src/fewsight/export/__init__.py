"""Export of selected checkpoints to one ONNX file."""
