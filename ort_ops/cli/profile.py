"""`ort-ops profile`"""

import argparse
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ort_ops.cli import numeric, shared
from ort_ops.errors import InputError, some
from ort_ops.onnx_io import writing
from ort_ops.step import losses
from ort_ops.testing.made_up import made_up_feeds
from ort_ops.trainer.command import CommandTrainer
from ort_ops.trainer.profile import Profile

_MOST_ROWS = 20


def add_to(commands: Any) -> None:
    parser = shared.command(commands, "profile", "show a step's time and memory by layer, and what is not fused", run)
    add = parser.add_argument
    add("--loss", default="mse", metavar="NAME", help=f"{', '.join(losses.NAMED)}, or none (default: mse)")
    add("--feeds", metavar="FILE.npz", help="one batch, with its target (default: made up)")
    add("--batch-size", type=int, default=32, metavar="N", help="of the made-up batch (default: 32)")
    add("--length", type=int, metavar="N", help="of its other open axes (default: 128, and 224 in an image)")
    add("--depth", type=int, default=4, metavar="N", help="how many parts of a layer's name to keep (default: 4)")
    add("--trace", metavar="FILE.json", help="for chrome://tracing or Perfetto")
    shared.add_execution(parser)
    shared.add_selection(parser)


def _grouped(amounts: Mapping[str, float], depth: int) -> Counter[str]:
    found: Any = Counter()
    for layer, amount in amounts.items():
        found[".".join(layer.split(".")[:depth])] += amount
    return found


def _report(profile: Profile, depth: int) -> None:
    times, held = _grouped(profile.by_layer(), depth), _grouped(profile.held, depth)
    total = times.total() or 1
    print(
        f"A step takes {profile.seconds * 1e3:.3g} ms. "
        f"Its {len(profile.nodes)} nodes take {total / 1e3:.3g} ms one at a time."
    )
    print(
        f"Weights and optimiser hold {profile.state_bytes / 2**20:.1f} MiB, "
        f"and other tensors up to {held.total() / 2**20:.1f} MiB."
    )
    if profile.obstacle:
        print(f"It runs without CUDA graphs: {profile.obstacle}.")
    names = [name for name, _ in times.most_common()]
    groups = {name: [name] for name in names[:_MOST_ROWS]}
    if rest := names[_MOST_ROWS:]:
        groups[f"{len(rest)} more"] = rest
    rows = [("layer", "ms", "share", "MiB")]
    for label, own in groups.items():
        spent, kept = (sum(amounts[name] for name in own) for amounts in (times, held))
        rows.append((label, f"{spent / 1e3:.3f}", f"{spent / total:.1%}", f"{kept / 2**20:.1f}"))
    shared.print_section("By layer, forward and backward", rows)
    unfused = defaultdict(list)
    for each, reason in profile.unfused():
        unfused[each.node.op_type, reason].append(each)
    costs = {key: sum(each.microseconds for each in nodes) for key, nodes in unfused.items()}
    shared.print_section(
        "Not fused",
        (
            (
                op_type,
                f"{costs[op_type, why] / 1e3:.3f} ms",
                some(dict.fromkeys(e.node.layer for e in unfused[op_type, why]), 2),
                why,
            )
            for op_type, why in sorted(costs, key=costs.__getitem__, reverse=True)
        ),
    )


def run(arguments: argparse.Namespace) -> None:
    if min(arguments.batch_size, arguments.depth, arguments.length or 1) < 1 or arguments.length == 0:
        raise InputError("--batch-size, --length and --depth must be at least 1.")
    if arguments.trace:
        writing.check_destination(arguments.trace, [arguments.model, *filter(None, [arguments.feeds])])
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"  # so that a node's time is its kernels'
    options = {**shared.selection(arguments), "precision": arguments.precision, "recompute": arguments.recompute}
    loss = None if arguments.loss == "none" else arguments.loss
    trainer = CommandTrainer(
        arguments.model, arguments.backend, threads=arguments.threads, loss=loss, lr=0.0, **options
    )
    if arguments.feeds:
        batch = numeric.read_feeds(arguments.feeds)
    elif arguments.loss in shared.TEXT_LOSSES:
        pairs = [2] * (arguments.loss != "next_token")
        tokens = np.ones((arguments.batch_size, *pairs, arguments.length or 128), np.int64)
        batch = dict.fromkeys(trainer.input_names, tokens)
    else:
        guesses = arguments.batch_size, arguments.length or 128, arguments.length or 224
        batch = made_up_feeds(trainer.step_graph.builder, guesses=guesses, only=trainer.step_graph.description.batch)
    profile = trainer.profile(batch)
    _report(profile, arguments.depth)
    if arguments.trace:
        writing.write_text(Path(arguments.trace), profile.trace())
