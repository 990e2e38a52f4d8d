"""Times the encoder's step on one process and on several, beside PyTorch's DistributedDataParallel.

python -m benchmarks.distributed --device cpu     # 2 processes of one thread
python -m benchmarks.distributed --device cuda    # what the exchange costs one process
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.step_workers import RATE, Contender

_LEAST_SPEED_UP, _MOST_COST, _ROUNDS = 1.7, 1.03, 3


def _ours(who: str, options: argparse.Namespace, batch: dict[str, np.ndarray]) -> Contender:
    import ort_ops

    mode: Any = {"alone": False, "ours": True, "sharded": "sharded"}[who]
    settings = {"loss": "cross_entropy", "lr": RATE, "precision": "bfloat16" if options.device == "cuda" else "float32"}
    path = Path(options.exports, "encoder.onnx")
    trainer = ort_ops.Trainer(path, options.device, threads=1, distributed=mode, **settings)  # type: ignore[arg-type]
    return Contender(lambda: trainer.step(batch))


def _pytorch(options: argparse.Namespace, batch: dict[str, np.ndarray], rank: int, size: int) -> Contender:
    import torch

    from benchmarks.architectures import MODELS

    torch.set_num_threads(1)
    module, (*inputs, target) = MODELS["encoder"].module(), map(torch.from_numpy, batch.values())
    if size > 1:
        torch.distributed.init_process_group("gloo", f"file://{options.meeting}", rank=rank, world_size=size)
        module = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(module.parameters(), RATE, fused=True)

    def step() -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(*inputs), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Contender(step)


def _work(options: argparse.Namespace) -> None:
    from mpi4py import MPI

    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    tokens = np.random.default_rng(0).integers(1, 30522, (options.rows, 128 if options.device == "cuda" else 64))
    whole = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "target": tokens[:, 0] % 2}
    batch = {name: np.array_split(array, size)[rank] for name, array in whole.items()}
    contender = _pytorch(options, batch, rank, size) if options.who == "pytorch" else _ours(options.who, options, batch)
    count = 100 if options.device == "cuda" else 1
    contender.milliseconds(2 * count)
    milliseconds = statistics.median(contender.milliseconds(count) for _ in range(3))
    print(*[milliseconds] * (rank == 0))


def _time(who: str, processes: int, options: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        given = {"who": who, "meeting": f"{scratch}/meeting"} | {
            k: vars(options)[k] for k in ("device", "rows", "exports")
        }
        command = [sys.executable, "-m", "benchmarks.distributed", *(f"--{k}={v}" for k, v in given.items())]
        return float(subprocess.check_output(["mpiexec", "-n", str(processes), *command], text=True).split()[-1])


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cpu")
    parser.add_argument("--rows", type=int, default=32, help="of the whole batch")
    parser.add_argument("--exports", help="as for benchmarks.steps")
    for hidden in ("--who", "--meeting"):
        parser.add_argument(hidden, help=argparse.SUPPRESS)
    if (options := parser.parse_args()).who:
        return _work(options)
    on_the_cpu = [("alone", 1), ("ours", 2), ("sharded", 2), ("pytorch", 1), ("pytorch", 2)]
    cases = [("alone", 1), ("ours", 1)] if options.device == "cuda" else on_the_cpu
    with tempfile.TemporaryDirectory() as scratch:
        options.exports = options.exports or scratch
        if not (path := Path(options.exports, "encoder.onnx")).exists():
            from benchmarks.architectures import MODELS

            MODELS["encoder"].export(path)
        rounds = [[_time(*case, options) for case in cases] for _ in range(1 if options.device == "cuda" else _ROUNDS)]
    times = np.median(rounds, 0)
    print(
        "who,processes,ms",
        *(f"{who},{count},{ms:.4g}" for (who, count), ms in zip(cases, times, strict=True)),
        sep="\n",
    )
    if options.device == "cuda":
        sys.exit(bool(times[1] > _MOST_COST * times[0]))
    sys.exit(bool(times[0] < _LEAST_SPEED_UP * times[1] or times[1] > times[4]))


if __name__ == "__main__":
    main()
