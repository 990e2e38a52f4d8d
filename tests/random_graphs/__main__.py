"""python -m tests.random_graphs FIRST COUNT: judges a range of seeds, and prints each fault with its graph."""

import argparse
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # must be set before ONNX Runtime starts

import numpy as np

from tests.random_graphs.cases import draw
from tests.random_graphs.workers import verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("--backend", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--graph-optimisers", action="store_true", help="ONNX Runtime's own, on the plain gradient")
    arguments = parser.parse_args()
    seeds, margins, faulty, runtimes = range(arguments.first, arguments.first + arguments.count), [], 0, 0
    for seed, verdict in zip(
        seeds, verdicts(seeds, arguments.jobs, arguments.backend, arguments.graph_optimisers), strict=True
    ):
        margins.append(verdict.margin)
        faulty, runtimes = faulty + bool(verdict.faults), runtimes + verdict.is_the_runtimes
        if verdict.faults:
            title = f"seed {seed}" + ", which ONNX Runtime's CUDA kernels get wrong too" * verdict.is_the_runtimes
            print(title, *(f"  ! {fault}" for fault in verdict.faults), draw(seed), "", sep="\n", flush=True)
        if len(margins) % 1000 == 0 or seed == seeds[-1]:
            held = ", ".join(f"{np.mean(np.less(margins, each)):.1%} to {each:g}" for each in (1e-3, 1e-1))
            found = f"{faulty} with faults ({runtimes} ONNX Runtime's)"
            print(f"{len(margins)} graphs, {found}; a gradient was held in {held}", flush=True)
    return int(faulty > runtimes)


if __name__ == "__main__":
    sys.exit(main())
