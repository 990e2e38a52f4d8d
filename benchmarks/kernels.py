"""Times our kernels, a plain copy and the peers in one run, and prints a Markdown table.

python -m benchmarks.kernels --device cuda
python -m benchmarks.kernels --device cpu --threads 8 --match "smooth L1"
"""

import argparse
import contextlib
import ctypes
import math
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort
import torch

from benchmarks.bound_node import BoundNode
from benchmarks.kernel_cases import Problem, Source, cases
from benchmarks.plain_graphs import PLAIN
from benchmarks.timing import Action, copy_rate, median_time

PEERS = {"cuda": ["eager", "compile", "standard"], "cpu": ["eager", "standard"]}
AT_COPY_RATE = 0.9
LEVEL = 1.03  # times this close count as level


@dataclass
class Measurement:
    limit: float  # the time for the bytes that must move, at the copy rate
    ours: float
    scratch: float | None  # as a share of the inputs
    peers: dict[str, float]


def check_agreement(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        in_range = theirs.to(ours.dtype).isfinite()  # the sum of a giant row overflows float16
        error = torch.where(in_range, ours - theirs, 0).abs().max()
        limits = torch.finfo(ours.dtype)  # the softmax of a giant sequence underflows float16
        if not error <= 2e-3 * theirs.abs().max() + limits.tiny * limits.eps:
            raise AssertionError(f"Our result differs from PyTorch's by {error}.")


def time_peer(peer: str, problem: Problem, outputs: list[torch.Tensor], options: argparse.Namespace) -> float:
    if peer == "standard":
        actions: list[Action] = [
            BoundNode(problem, outputs, options.threads, "plain" if problem.op in PLAIN else "lowered")
        ]
    elif peer == "compile":
        if not options.dynamic:
            torch.compiler.reset()
        compiled = torch.compile(problem.formula, dynamic=options.dynamic, fullgraph=True)
        actions = [lambda: compiled(*problem.arguments)]
    else:
        actions = [lambda: problem.formula(*problem.arguments), *filter(None, [problem.other_eager])]
    return min(median_time(options.device, action, options.repeats) for action in actions)


def time_peers(problem: Problem, outputs: list[torch.Tensor], options: argparse.Namespace) -> dict[str, float]:
    times = dict.fromkeys(options.peers, math.nan)
    for peer in times:
        try:
            times[peer] = time_peer(peer, problem, outputs, options)
        except Exception as error:  # one peer's gap should not cost the rest of the table
            print(f"{peer} cannot run {problem.op}: {error!s:.300}", file=sys.stderr)
    return times


def measure(problem: Problem, rate: float, options: argparse.Namespace) -> Measurement:
    expected = problem.formula(*(t.float() if t.is_floating_point() else t for t in problem.arguments))
    outputs = [torch.full_like(tensor, torch.nan, dtype=problem.inputs[0].dtype) for tensor in expected]
    node = BoundNode(problem, outputs, options.threads, "kernel")
    ours = median_time(options.device, node, options.repeats)
    scratch = node.gpu_scratch_bytes() / problem.input_bytes() if options.device == "cuda" else None
    del node  # its threads would spin beside the peers'
    check_agreement(outputs, expected)
    limit = (problem.input_bytes() + sum(tensor.nbytes for tensor in outputs)) / rate
    return Measurement(limit, ours, scratch, time_peers(problem, outputs, options))


def missed_targets(name: str, device: str, result: Measurement) -> list[str]:
    if name.startswith("index add"):
        return []  # it has none
    ours, peers = result.ours, result.peers
    if device == "cuda":
        lead = 5 if name.startswith("expand dX") and "skewed" in name else 1 / LEVEL
        met = {
            "copy rate": result.limit / ours >= AT_COPY_RATE,
            "compile": peers.get("compile", math.inf) >= lead * ours,
            "scratch": (result.scratch or 0) < 0.05,
        }
    else:
        met = {
            peer: peers[peer] > lead * ours or result.limit / max(ours, peers[peer]) >= AT_COPY_RATE
            for peer, lead in [("eager", 1), ("standard", 2)]
            if peer in peers
        }
    return [target for target, is_met in met.items() if not is_met]


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def hardware(options: argparse.Namespace) -> str:
    if options.device == "cuda":
        return torch.cuda.get_device_name()
    description = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    model = re.search(r"model name\s*: (.*)", description)
    return f"{model[1] if model else platform.machine()}, {options.threads} threads"


def keep_freed_memory() -> None:
    """Without this, PyTorch pays page faults for every result on the CPU, while our outputs are bound once."""
    trim_threshold, mmap_max = -1, -4
    with contextlib.suppress(AttributeError):  # not glibc
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)


def parse_options(description: str | None, peers: dict[str, list[str]]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=PEERS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for us and the peers alike")
    parser.add_argument("--match", default="", help="only cases whose name matches this regular expression")
    parser.add_argument("--types", nargs="+", choices=["float32", "float16"], default=["float32", "float16"])
    parser.add_argument("--peers", nargs="*", choices=peers["cuda"], help="default: all, but no compile on the CPU")
    parser.add_argument("--dynamic", action="store_true", help="compile for dynamic shapes, which takes less long")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    if options.peers is None:
        options.peers = peers[options.device]
    return options


def start(options: argparse.Namespace) -> float:
    """Prints the conditions, and returns the copy rate."""
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 256  # formulas share code
    torch.set_num_threads(options.threads)
    keep_freed_memory()
    rate = copy_rate(options.device, options.repeats)
    print(f"{hardware(options)}; ONNX Runtime {ort.__version__}, PyTorch {torch.__version__}.")
    print(f"Copy rate {rate / 1000:.0f} GB/s. Times in microseconds.\n")
    return rate


def main() -> None:
    options = parse_options(__doc__, PEERS)
    rate = start(options)
    scratch_column = ["scratch"] if options.device == "cuda" else []
    columns = ["ours", "of copy rate", *options.peers, *scratch_column]
    print_row("case", "type", *columns, "missed")
    print_row("---", "---", *["--:"] * len(columns), "---")
    for name, make_problem in cases():
        for dtype in options.types if re.search(options.match, name) else []:
            result = measure(make_problem(Source(options.device, getattr(torch, dtype))), rate, options)
            figures = [f"{result.ours:.0f}", f"{result.limit / result.ours:.0%}"]
            figures += [f"{time:.0f}" for time in result.peers.values()]
            figures += [] if result.scratch is None else [f"{result.scratch:.1%}"]
            print_row(name, dtype, *figures, ", ".join(missed_targets(name, options.device, result)))


if __name__ == "__main__":
    main()
