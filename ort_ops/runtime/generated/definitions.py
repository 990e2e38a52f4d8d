"""Tells the library what each Region node does; see kernels/ops/region/definition.h."""

import ctypes
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir

from ort_ops.ir import Graph, Node, Value
from ort_ops.ir.exact_shapes import shape_of
from ort_ops.ir.sizes import Exact
from ort_ops.passes.specialise.size_inputs import size_input
from ort_ops.regions import cpu_program
from ort_ops.regions.cuda import source, threads
from ort_ops.regions.fusion import Abilities
from ort_ops.regions.grouping import Region
from ort_ops.runtime import libraries

Definitions = dict[int, np.ndarray]  # the words for each key


@dataclass(frozen=True)
class Generator:
    abilities: Abilities
    # From CUDA source to the addresses of functions. Without it, regions become programs for the CPU.
    compile: Callable[[Iterable[str]], Mapping[str, int]] | None = None


ON_THE_CPU = Generator(Abilities(has_stages=False, most_parts=4, gathers_by_data=False))
CUDA_ABILITIES = Abilities(has_stages=True, most_parts=32, gathers_by_data=True, split=threads.split)


def _listed(rows: Iterable[Sequence[int]]) -> list[int]:
    rows = list(rows)
    return [len(rows), *(word for row in rows for word in row)]


def define(g: Graph, regions: Mapping[Node, Region], generator: Generator) -> Definitions:
    """Gives each node its key, and as its first input the sizes that any of them needs."""
    slots: dict[Exact, int] = {}

    def slot(size: Exact) -> int:
        return slots.setdefault(size, len(slots))

    def sizes(entries: Iterable[Exact]) -> list[int]:
        return _listed([slot(size)] for size in entries)

    launches = {node: source.generate(region) if generator.compile else [] for node, region in regions.items()}
    functions = generator.compile(each.source for own in launches.values() for each in own) if generator.compile else {}
    definitions = {}
    for node, region in regions.items():
        words = [
            *_listed([int(buffer.dtype), *sizes([buffer.size])] for buffer in region.inputs),
            *_listed([int(output.dtype or 0), *sizes(shape_of(output))] for output in node.outputs),
            *_listed([functions[k.source], slot(k.blocks), k.threads, *sizes(k.arguments)] for k in launches[node]),
            *(() if generator.compile else cpu_program.encode(region, slot)),
        ]
        definitions[key := secrets.randbits(63)] = np.array(words, np.int64)
        node.attributes = {"key": onnx_ir.AttrInt64("key", key)}
    values = size_input(g, list(slots))
    unread = [_anchor(g)] if generator.compile and any(node.is_a("Shape", "Size") for node in g.nodes) else []
    for node in regions:
        with node.relinked():
            node.inputs[:] = [values, *node.inputs, *unread]
    return definitions


def _anchor(g: Graph) -> Value:
    """ONNX Runtime moves a node that reads a size to the CPU, unless it also reads a constant of over 100 elements."""
    later, g.nodes = g.nodes, []
    anchor = g.node("Constant", [], {"value": np.zeros(128, np.uint8)}).output
    g.nodes += later
    return anchor


@cache
def _define_region(backend: str) -> Callable[[int, int | None], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(
        ("OrtOpsDefineRegion", ctypes.CDLL(libraries.library_path(backend)))
    )


@contextmanager
def defined(definitions: Definitions, backend: str) -> Iterator[None]:
    """For while a session is opened."""
    try:
        for key, words in definitions.items():
            _define_region(backend)(key, words.ctypes.data)
        yield
    finally:
        for key in definitions:
            _define_region(backend)(key, None)
