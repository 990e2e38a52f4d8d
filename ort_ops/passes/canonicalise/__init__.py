"""Rewrites that bring nodes into the one form that later passes and ONNX Runtime handle."""
