"""How long `ort_ops.grad` takes: on a real model, and as a graph grows.

python -m benchmarks.graph_building [MODEL.onnx]
"""

import argparse
import os
import statistics
import time
from typing import Any

import numpy as np
import onnx

import ort_ops

REPEATS = 5


def residual_stack(blocks: int) -> onnx.ModelProto:
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["batch", "length", 8])
    for block in range(blocks):
        normalised = g.LayerNormalization(x, g.weight(f"scale{block}", np.ones(8, np.float32)))
        mixed = g.Softmax(normalised @ normalised.transpose(0, 2, 1)) @ x
        x = x + g.Tanh(mixed @ g.weight(f"weight{block}", np.eye(8, dtype=np.float32)))
    return g.model(y=x)


def seconds(model: Any) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        ort_ops.grad(model)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="an .onnx file to time as well")
    if path := parser.parse_args().model:
        print(f"{os.path.basename(path)}: {seconds(path):.2f} s, reading the file included")
    for model in map(residual_stack, (100, 1000)):
        print(f"{len(model.graph.node)} nodes: {seconds(model):.2f} s")


if __name__ == "__main__":
    main()
