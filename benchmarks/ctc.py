"""Times the CTC loss, its gradient and a step of descent on the scores themselves, beside PyTorch's.

python -m benchmarks.ctc --device cuda
"""

import argparse
import os
import statistics
import sys
from typing import Any

import numpy as np

from benchmarks.step_workers import Contender

# Rows, frames, classes and labels.
_CASES = {"a line of Latin text": (64, 80, 97, 25), "of Chinese": (32, 40, 6625, 12), "speech": (32, 500, 32, 150)}


def _ours(scores: np.ndarray, labels: np.ndarray, device: str) -> Contender:
    import ort_ops

    g = ort_ops.Builder()
    trainer = ort_ops.Trainer(g.model(y=g.Identity(g.weight("w", scores))), device, loss="ctc", optimizer="sgd", lr=1.0)
    return Contender(lambda: trainer.step({"target": labels})).warm_up(0)


def _pytorch(scores: np.ndarray, labels: np.ndarray, device: str) -> Contender:
    import torch

    w = torch.tensor(scores, device=device, requires_grad=True)
    optimizer, target = torch.optim.SGD([w], 1.0, fused=True), torch.tensor(labels, device=device)
    frames, counts = ([array.shape[1]] * len(array) for array in (scores, labels))

    def step() -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.ctc_loss(w.log_softmax(2).transpose(0, 1), target, frames, counts)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Contender(step).warm_up(0)


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device, random, is_behind = parser.parse_args().device, np.random.default_rng(0), False
    print("case,rows,frames,classes,labels,ours ms,PyTorch ms")
    for name, (rows, frames, classes, length) in _CASES.items():
        problem = (
            random.standard_normal((rows, frames, classes), np.float32),
            random.integers(1, classes, (rows, length)),
        )
        contenders = _ours(*problem, device), _pytorch(*problem, device)
        np.testing.assert_allclose(contenders[0].losses, contenders[1].losses, rtol=1e-4)
        ours, theirs = (statistics.median(each.milliseconds(10) for _ in range(5)) for each in contenders)
        print(f"{name},{rows},{frames},{classes},{length},{ours:.3g},{theirs:.3g}")
        is_behind |= ours > 1.03 * theirs
    sys.exit(is_behind)


if __name__ == "__main__":
    main()
