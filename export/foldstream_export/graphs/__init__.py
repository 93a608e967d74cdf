"""From a torch network to the ONNX graphs of a bundle."""
