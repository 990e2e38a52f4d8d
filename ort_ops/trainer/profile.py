"""Where a step's time and memory go, by the layers of the user's model."""

import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Node, Value
from ort_ops.ir.exact_shapes import has_shape, shape_of
from ort_ops.ir.sizes import hint
from ort_ops.regions import elements
from ort_ops.runtime.variants import Variant
from ort_ops.trainer.stepper import Stepper

_WARM_UP, _TIMED, _TRACED = 3, 5, 4


@dataclass(frozen=True)
class Timed:
    node: Node
    microseconds: float
    members: Sequence[Node]  # what it does the work of


@dataclass(frozen=True)
class Profile:
    seconds: float  # of a step as it normally runs
    nodes: list[Timed]
    held: dict[str, int]  # the bytes of each layer's tensors when most are alive
    state_bytes: int
    obstacle: str | None  # to CUDA graphs

    def by_layer(self) -> dict[str, float]:
        """A region's time is shared among its members."""
        found: dict[str, float] = defaultdict(float)
        for each in self.nodes:
            for member in each.members:
                found[member.layer] += each.microseconds / len(each.members)
        return found

    def unfused(self) -> Iterator[tuple[Timed, str]]:
        """The nodes that ONNX Runtime's own kernels run, and why."""
        for each in self.nodes:
            if each.node.operator is None and not each.node.is_a(*elements.RESHAPES) and each.members[0] is each.node:
                yield each, each.node.miss or elements.obstacle(each.node) or "it is as fast by itself"

    def trace(self) -> str:
        """In Chrome's format, with the nodes end to end."""
        events, now = [], 0.0
        for each in self.nodes:
            details = {
                "operators": [m.op_type for m in each.members],
                "layers": sorted({m.layer for m in each.members}),
            }
            events.append(
                {
                    "name": each.node.op_type,
                    "ph": "X",
                    "pid": 0,
                    "tid": 0,
                    "ts": now,
                    "dur": each.microseconds,
                    "args": details,
                }
            )
            now += each.microseconds
        return json.dumps({"traceEvents": events})


def measure(stepper: Stepper, batch: Any) -> Profile:
    """Trains on the batch several times."""
    times = []
    for _ in range(_WARM_UP + _TIMED):
        start = time.perf_counter()
        stepper.step(batch).loss()
        times.append(time.perf_counter() - start)
    state, feeds = stepper.state, stepper.inputs.feeds(batch, stepper.run.labels)
    variant, _ = state.variants.find(feeds)
    if variant.batch is None:
        raise InputError("Only a step that is specialised can be profiled. Choose the back end cpu or cuda.")
    obstacle = variant.obstacle
    durations = _node_times(stepper, variant, batch)
    members, nodes = variant.fused.members, [node for node in variant.g.nodes if not node.is_a("Constant")]
    timed = [
        Timed(node, durations[str(node.name)], members.get(node, [node])) for node in nodes if node.name in durations
    ]
    return Profile(statistics.median(times[_WARM_UP:]), timed, _held(nodes, members), state.layout.size, obstacle)


def _node_times(stepper: Stepper, variant: Variant, batch: Any) -> dict[str, float]:
    for number, node in enumerate(variant.g.nodes):
        node.name = f"{node.op_type}_{number}"
    with tempfile.TemporaryDirectory(prefix="ort-ops-") as folder:
        variant.session = variant.binding = None
        variant.model.profile_prefix, variant.obstacle = f"{folder}/step", "it is being profiled"
        for _ in range(_TRACED):
            stepper.step(batch).loss()
        assert variant.session is not None
        events = json.loads(Path(variant.session.end_profiling()).read_text())
    runs = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            runs[event["name"].removesuffix("_kernel_time")].append(event["dur"])
    return {name: min(each) for name, each in runs.items()}


def _bytes(value: Value) -> int:
    return prod(map(hint, shape_of(value))) * int(value.dtype.itemsize) if has_shape(value) and value.dtype else 0


def _held(nodes: Sequence[Node], members: Mapping[Node, Sequence[Node]]) -> dict[str, int]:
    """From the shapes. The state, and what kernels need only while they run, are left out."""
    owners: dict[Value | None, Value] = {}
    spans: dict[Value, list[int]] = {}
    for moment, node in enumerate(nodes):
        for value in node.reads:
            if value in owners:
                spans[owners[value]][1] = moment
        if node.is_a(*elements.RESHAPES):
            owners.update({node.output: owners[node.input(0)]} if node.input(0) in owners else {})
        else:
            made = [value for value in node.outputs if value.uses and value not in node.builder.roots]
            owners.update(zip(made, made, strict=True))
            spans.update({value: [moment, moment] for value in made})
    change = np.zeros(len(nodes) + 1, np.int64)
    for value, (first, last) in spans.items():
        change[[first, last + 1]] += np.array([1, -1]) * _bytes(value)
    peak, found = int(change.cumsum().argmax()), defaultdict[str, int](int)
    for value, (first, last) in spans.items():
        if first <= peak <= last:
            found[members.get(nodes[first], [nodes[first]])[0].layer] += _bytes(value)
    return found
