"""A typed builder for ONNX graphs, and the registries of operators and rules."""
