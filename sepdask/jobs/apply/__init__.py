"""Running the user's own function or ONNX network over an image."""
