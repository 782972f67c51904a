"""The export of a model file as ONNX and as a MONAI bundle."""
