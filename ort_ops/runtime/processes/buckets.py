"""Replaces a step's AllReduce nodes by buckets, each of which is sent as soon as it is full and awaited when needed."""

import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir

from ort_ops.ir import INTERNAL_DOMAIN, Graph, Node, Value, dtypes, eliminate_dead_code, rewrite
from ort_ops.ir.table import GENERATED
from ort_ops.step.data_parallel import PROCESSES
from ort_ops.step.layout import STEP

_FULL_BYTES, _ALIGNMENT = 16 << 20, 16  # the second as in kernels/ops/exchange


@dataclass
class Bucket:
    dtype: np.dtype
    nodes: list[Node] = field(default_factory=list)
    size: int = 0  # in bytes
    key: int = field(default_factory=lambda: secrets.randbits(63))


def _is_sum(node: Node) -> bool:
    return node.is_a("AllReduce", domain=INTERNAL_DOMAIN)


def remove_sums(g: Graph) -> None:
    """For a process that is alone."""
    rewrite(g, lambda node: node.input(0) if _is_sum(node) else None)


def _shape(node: Node, processes: int) -> list[int]:
    sizes = [processes if size == PROCESSES else size for size in node.output.shape or ()]
    assert node.output.shape is not None and all(isinstance(size, int) for size in sizes), node
    return sizes  # type: ignore[return-value]


def _filled(nodes: Sequence[Node], processes: int) -> Iterator[Bucket]:
    bucket = None
    for node in nodes:
        dtype = (node.output.dtype or dtypes.FLOAT).numpy()
        if bucket is None or bucket.dtype != dtype or bucket.size >= _FULL_BYTES or not node.attribute("can_wait"):
            yield (bucket := Bucket(dtype))
        bucket.nodes.append(node)
        bucket.size += -(-math.prod(_shape(node, processes)) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _node(g: Graph, op_type: str, inputs: list[Value | None], outputs: list[Value], **numbers: int | list[int]) -> None:
    attributes = {
        name: onnx_ir.AttrInt64s(name, each) if isinstance(each, list) else onnx_ir.AttrInt64(name, each)
        for name, each in numbers.items()
    }
    g.append(Node(g, op_type, GENERATED, inputs, attributes, outputs=outputs))


def make_buckets(g: Graph, processes: int) -> list[Bucket]:
    """In the order in which they are sent. The last holds the processes' reports."""
    eliminate_dead_code(g)
    old, sums = g.nodes, list(filter(_is_sum, g.nodes))
    place = {value: index for index, node in enumerate(old) for value in node.outputs}

    def ready_at(node: Node) -> int:
        """Where it can be sent. A gradient is moved up to its making."""
        return place.get(node.input(0), -1) + 1 if node.attribute("can_wait") else place[node.output]

    waiting = sorted((node for node in sums if node.attribute("can_wait")), key=ready_at)
    buckets = [*_filled(waiting, processes), *_filled([n for n in sums if not n.attribute("can_wait")], processes)]
    sends = sorted(buckets, key=lambda bucket: ready_at(bucket.nodes[-1]))
    unsent, token = sends[::-1], g.inputs[STEP]
    awaited = {min(bucket.nodes, key=lambda node: place[node.output]): bucket for bucket in buckets}
    tokens, results = dict[int, Value](), dict[Value, Value]()
    g.nodes, g.opsets[GENERATED] = [], 1
    for index, node in enumerate(old):
        while unsent and ready_at(unsent[-1].nodes[-1]) <= index:
            bucket = unsent.pop()
            inputs = [token, *(each.input(0) for each in bucket.nodes)]
            token = tokens[bucket.key] = Value(g, dtypes.INT64, (1,))
            _node(g, "Send", [*inputs], [token], key=bucket.key, count=len(bucket.nodes))
        if node in awaited:
            bucket = awaited[node]
            shapes = [_shape(each, processes) for each in bucket.nodes]
            outputs = [Value(g, node.output.dtype, tuple(shape)) for shape in shapes]
            layout = {"ranks": [*map(len, shapes)], "sizes": [size for shape in shapes for size in shape] or [0]}
            _node(g, "Receive", [tokens[bucket.key]], outputs, key=bucket.key, **layout)
            results.update(zip((each.output for each in bucket.nodes), outputs, strict=True))
        g.nodes.append(node)
    rewrite(g, lambda node: results[node.output] if _is_sum(node) else None)
    for bucket in buckets:
        bucket.nodes = []
    return sends
