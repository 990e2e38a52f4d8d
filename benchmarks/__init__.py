"""Benchmarks. They need PyTorch, as a peer."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # must be set before ONNX Runtime starts
