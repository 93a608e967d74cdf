"""Training, ONNX export and stacker fitting."""
