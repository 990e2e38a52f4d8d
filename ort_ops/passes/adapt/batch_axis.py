"""Lets a model that takes one example at a time train on batches."""

import math

import numpy as np

from ort_ops.errors import ModelError
from ort_ops.ir import Symbol, Value, dtypes, idioms
from ort_ops.onnx_io import export
from ort_ops.passes.adapt.replay import Replay
from ort_ops.passes.adapt.rows import Rows
from ort_ops.passes.program import Program

_BATCH = Symbol("batch")
_CHECKED_ROWS, _OPEN_SIZES = 3, (64, 224)
_LARGEST_ROW = 2**20  # in elements, unless its fixed sizes alone are more
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.05


def _tensors(program: Program) -> list[Value]:
    g = program.builder
    return [value for value in g.inputs.values() if value not in g.initializers and value.shape != ()]


def _has_one_row(value: Value) -> bool:
    return (value.shape or ())[:1] == (1,)


def _only_claims_a_batch(program: Program) -> bool:
    """Tools that free a batch size often rename the first axes, and leave the Reshape constants inside as they were."""
    sizes = {(value.shape or (None,))[0] for value in _tensors(program)}
    stated = {str(value.shape[0]) if value.shape else None for value in program.source.graph.outputs}
    is_named = len(sizes) == 1 and isinstance(size := next(iter(sizes)), Symbol) and stated == {size.name}
    return is_named and all(map(_has_one_row, program.outputs.values()))


def takes_one_row(program: Program, further_outputs: list[Value]) -> bool:
    ports = [*_tensors(program), *program.outputs.values(), *further_outputs]
    return bool(_tensors(program)) and (all(map(_has_one_row, ports)) or _only_claims_a_batch(program))


def _pinned(program: Program) -> Program:
    """With 1 for the first size of each input where that is open."""
    if all(not value.shape or isinstance(value.shape[0], int) for value in _tensors(program)):
        return program
    replay = Replay(program)
    for name, old in replay.fed.items():
        new = replay.twins[old] = replay.add_input(name)
        new.shape = (1, *old.shape[1:]) if old.shape and not isinstance(old.shape[0], int) else old.shape
    for node in program.builder.nodes:
        for old, new in zip(node.outputs, replay.copy(node, [replay.twins[v] for v in node.reads]), strict=True):
            replay.twins[old] = new
            replay.keep_name(old, new)
    return replay.finish({name: replay.twins[value] for name, value in program.outputs.items()})


def with_batch_axis(program: Program) -> Program:
    """The batch takes the place of a first axis of size 1, and else goes before the first axis. Scalars are shared."""
    rows = Rows(program := _pinned(program))
    for name, old in rows.fed.items():
        new = rows.add_input(name)
        if old.shape == ():
            rows.twins[old] = new
        else:
            rows.define([old], [new], is_apart=not _has_one_row(old))
            new.shape = (_BATCH, *(old.shape or ())[_has_one_row(old) :])
            rows.count = idioms.size_of(new, 0)

    def batched(old: Value) -> Value:
        return rows.merged(old) if _has_one_row(old) else rows.apart(old)

    for node in program.builder.nodes:
        rows.add(node)
        for old in (value for value in node.outputs if value.name is not None):
            rows.keep_name(old, batched(old))
    return rows.finish({name: batched(value) for name, value in program.outputs.items()})


def _largest_open_size(value: Value) -> int:
    fixed = [size for size in value.shape or () if isinstance(size, int)]
    count = len(value.shape or ()) - len(fixed)
    return max(int((_LARGEST_ROW / max(math.prod(fixed), 1)) ** (1 / count)), 1) if count else _LARGEST_ROW


def check_row_by_row(original: Program, batched: Program) -> None:
    """Raises ModelError unless both give the same on made-up rows. A model that takes no such rows passes."""
    original, random = _pinned(original), np.random.default_rng(0)
    inputs = {name: v for name, v in original.builder.inputs.items() if v not in original.builder.initializers}
    floats = [name for name, value in original.outputs.items() if value.dtype in dtypes.FLOATS]

    def made_up(value: Value, open_size: int) -> np.ndarray:
        shape = [size if isinstance(size, int) else open_size for size in value.shape or ()]
        drawn = random.uniform(0, 2, shape) if value.shape or value.dtype in dtypes.FLOATS else np.ones(())
        return (drawn >= 1 if value.dtype == dtypes.BOOL else drawn).astype((value.dtype or dtypes.FLOAT).numpy())

    largest = min(map(_largest_open_size, inputs.values()), default=1)
    for open_size in dict.fromkeys(min(size, largest) for size in _OPEN_SIZES):
        shared = {name: made_up(value, open_size) for name, value in inputs.items() if value.shape == ()}
        rows = [
            {name: made_up(value, open_size) for name, value in inputs.items()} | shared for _ in range(_CHECKED_ROWS)
        ]
        try:
            expected = export.run(original.builder, {name: original.outputs[name] for name in floats}, rows)
        except ModelError:
            continue
        join = {name: np.concatenate if _has_one_row(value) else np.stack for name, value in inputs.items()}
        batch = {name: join[name]([row[name] for row in rows]) for name in inputs} | shared
        (found,) = export.run(batched.builder, {name: batched.outputs[name] for name in floats}, [batch])
        return _compare(original, floats, found, expected)


def _compare(original: Program, names: list[str], found: list[np.ndarray], expected: list[list[np.ndarray]]) -> None:
    nodes = original.builder.nodes
    rounds = any(node.is_a("Round", "QuantizeLinear") or node.output.dtype in dtypes.HALVES for node in nodes)
    for name, together, *apart in zip(names, found, *expected, strict=True):
        wanted, given = (np.nan_to_num(np.asarray(each, np.float64)).ravel() for each in (apart, together))
        limit = (_ROUNDED_TOLERANCE if rounds else _TOLERANCE) * abs(wanted).max(initial=0)
        if given.size != wanted.size or abs(given - wanted).max(initial=0) > limit:
            raise ModelError(f"on a batch, {name!r} differs from what the model gives row by row")
