"""Times the encoder on batches that are padded to their longest text, against one shape repeated.

python -m benchmarks.lengths --device cuda
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

_ROWS, _LONGEST, _LIMIT = 32, 256, 1.5


def _batch(random: np.random.Generator, lengths: np.ndarray) -> dict[str, np.ndarray]:
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    tokens = random.integers(1, 30522, mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask, "target": random.integers(0, 2, _ROWS)}


def _milliseconds(trainer: Any, batches: list[dict[str, np.ndarray]]) -> float:
    start = time.perf_counter()
    float([trainer.step(batch) for batch in batches][-1])
    return (time.perf_counter() - start) / len(batches) * 1e3


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import ort_ops

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--exports", help="as for benchmarks.steps")
    options, random = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        if not (path := Path(options.exports or scratch, "encoder.onnx")).exists():
            from benchmarks.architectures import MODELS

            MODELS["encoder"].export(path)
        precision = "bfloat16" if options.device == "cuda" else "float32"
        trainer = ort_ops.Trainer(path, options.device, loss="cross_entropy", lr=1e-5, precision=precision)
        lengths = random.lognormal(3.6, 0.55, (2 * options.steps, _ROWS)).clip(4, _LONGEST).astype(int)
        batches = [_batch(random, each) for each in lengths]
        median = batches[np.argsort(lengths.max(1))[len(lengths) // 2]]
        _milliseconds(trainer, [median] * 4)
        repeated = _milliseconds(trainer, [median] * (options.steps // 5 + 1))
        first, later = (_milliseconds(trainer, half) for half in (batches[: options.steps], batches[options.steps :]))
    print(
        f"{len(set(lengths.max(1)))} lengths, of which the median is {median['input_ids'].shape[1]}: {repeated:.3g} ms"
    )
    for label, found in ((f"the first {options.steps} steps", first), ("the next as many", later)):
        print(f"{label}: {found:.3g} ms, {found / repeated:.2f} times that")
    sys.exit(first > _LIMIT * repeated)


if __name__ == "__main__":
    main()
