"""Unrolls a model that takes one chunk and a state, so that a step sees a window of chunks."""

from collections.abc import Mapping

from ort_ops.errors import ModelError, nearest
from ort_ops.ir import Symbol, Value, dims, dtypes
from ort_ops.passes.adapt.rows import Rows
from ort_ops.passes.program import Program

# An input of the unrolled model: which of the window's rows, counted time first, are no padding.
REAL_CHUNKS = "ort_ops.chunks"
_WINDOW_ROWS, _RECORDINGS, CHUNKS = Symbol("window rows"), Symbol("recordings"), Symbol("chunks")


def check_names(program: Program, carry: Mapping[str, str]) -> None:
    for given, taken in carry.items():
        for name, known, role in ((given, program.builder.inputs, "input"), (taken, program.outputs, "output")):
            if name not in known:
                raise ModelError(f"`carry` names the {role} {name!r}, which the model lacks. {nearest(name, known)}")
        before, after = program.builder.inputs[given], program.outputs[taken]
        if not before.shape or before.dtype != after.dtype or dims.shapes_differ(before.shape, after.shape):
            raise ModelError(f"`carry` feeds {after} to {before}, but they must be tensors of one type and shape.")
    if program.outputs.keys() <= set(carry.values()):
        raise ModelError("`carry` takes all of the model's outputs, which leaves none for the loss.")


def holds_one_recording(program: Program, carry: Mapping[str, str]) -> bool:
    return all(isinstance(size, int) for name in carry for size in program.builder.inputs[name].shape or ())


def _state_shape(name: str, value: Value) -> dims.Shape:
    shape = value.shape or ()
    if sum(not isinstance(size, int) for size in shape) != 1:
        raise ModelError(
            f"The state {name!r} is {dims.show(shape)}, but only its batch axis may be open. Fix the others."
        )
    return tuple(size if isinstance(size, int) else _RECORDINGS for size in shape)


def unrolled(program: Program, carry: Mapping[str, str], window: int) -> Program:
    """Inputs hold `window` batches one after the other. What does not depend on the state runs once for them all."""
    rows = Rows(program)
    g, states = rows.g, dict[Value | None, Value]()
    rows.count = g.constant([window])
    for name, old in rows.fed.items():
        new = rows.add_input(name)
        if name in carry:
            states[old], new.shape = new, _state_shape(name, old)
        elif old.shape == ():
            rows.twins[old] = new
        else:
            rows.define([old], [new], is_apart=False)
            new.shape = (_WINDOW_ROWS, *(old.shape or ())[1:])
    recurrent, follows_state = [], set(states)
    for node in program.builder.nodes:
        if follows_state.isdisjoint(node.reads):
            rows.add(node)
        else:
            recurrent.append(node)
            follows_state.update(node.outputs)
    pieces: dict[Value | None, list[Value]] = {}

    def at(turn: int, old: Value | None) -> Value:
        if old in states or not rows.varies(old):
            return states[old] if old in states else rows.twins[old]
        if old not in pieces:
            pieces[old] = g.node("Split", [rows.apart(old)], {"axis": 0, "num_outputs": window}, window).outputs
        return g.Squeeze(pieces[old][turn], [0])

    results: dict[str, list[Value]] = {name: [] for name in program.outputs if name not in carry.values()}
    for turn in range(window):
        for node in recurrent:
            states.update(zip(node.outputs, rows.copy(node, [at(turn, v) for v in node.reads]), strict=True))
        for name, found in results.items():
            found.append(at(turn, program.outputs[name]))
        states.update({rows.fed[given]: at(turn, program.outputs[taken]) for given, taken in carry.items()})
    real = g.add_input(REAL_CHUNKS, Value(g, dtypes.INT64, (CHUNKS,)))
    outputs = {name: g.Concat(*found, axis=0)[real] for name, found in results.items()}
    return rows.finish(outputs | {taken: states[rows.fed[given]] for given, taken in carry.items()})
