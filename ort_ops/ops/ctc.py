"""Ctc: minus the log probability of all paths through the frames that spell a row's labels (Graves et al., 2006).

X holds logits [rows, frames, classes]. A negative label ends its row. Occupancy is the share of the paths that a frame
spends on a blank, and then on each label. A row without any path has an infinite loss, and no gradient.
"""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Shape, Value, define, dims, dtypes, idioms, rule, sizes
from ort_ops.ir.idioms import masked, shape_of, size_of
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape

_WIDE, _INTEGERS = ("wide",), ("int64",)
_NEVER = -1e30  # in graphs, where infinity would give gradients of NaN


def _check(x: Any, labels: Any, lengths: Any, blank: int) -> None:
    check_rank("X", x, 3)
    check_rank("Labels", labels, 2)
    if x.shape is not None:
        check_same_shape("Labels", labels, "X's rows", labels.shape and (x.shape[0], labels.shape[1]))
        check_same_shape("Lengths", lengths, "a column", x.shape[:1])
        if isinstance(x.shape[2], int) and not 0 <= blank < x.shape[2]:
            raise InputError(f"blank is {blank}, but X has only {x.shape[2]} classes.")


def _shapes(x: Any, labels: Any, *_: Any, blank: int) -> list[Shape | None]:
    rows, frames, _classes = x.shape or dims.unknown(3)
    longest: Any = (labels.shape or dims.unknown(2))[1]
    return [(rows,), (rows, frames, 2), (rows, frames, longest + 1 if sizes.is_exact(longest) else dims.fresh())]


def _check_grad(x: Any, labels: Any, d_losses: Any, log_sum: Any, occupancy: Any, blank: int) -> None:
    _check(x, labels, None, blank)
    given = zip(("dLosses", "LogSumExp", "Occupancy"), (d_losses, log_sum, occupancy), strict=True)
    owners = ("a column", "a column pair", "the lattice")
    for (name, tensor), owner, shape in zip(given, owners, _shapes(x, labels, blank=blank), strict=True):
        check_same_shape(name, tensor, owner, shape)


def _paths(emitted: np.ndarray, states: np.ndarray) -> np.ndarray:
    """For each frame and state, the log probability of the paths that have got there."""
    skips = np.concatenate([[False] * 2, states[2:] != states[:-2]])[: len(states)]
    found, before = np.empty_like(emitted), np.where(np.arange(len(states)), -np.inf, 0)
    for frame, own in enumerate(emitted):
        behind = np.concatenate([[-np.inf] * 2, before])
        before = found[frame] = own + np.logaddexp.reduce([before, behind[1:-1], np.where(skips, behind[:-2], -np.inf)])
    return found


def _reference(x: np.ndarray, labels: np.ndarray, lengths: np.ndarray | None, blank: int) -> list[np.ndarray]:
    maximum = x.max(-1, keepdims=True)
    rest = np.log(np.exp(x - maximum).sum(-1, keepdims=True))
    losses, occupancy = np.zeros(len(x)), np.zeros((*x.shape[:2], labels.shape[1] + 1))
    for row, given in enumerate(labels):
        own, frames = given[np.cumsum(given < 0) == 0], x.shape[1] if lengths is None else max(lengths[row], 0)
        states, shares = np.full(2 * len(own) + 1, blank), occupancy[row, :frames, : len(own) + 1]
        states[1::2] = own
        if (own == blank).any() or (own >= x.shape[2]).any():
            losses[row], shares[...] = np.nan, np.nan
            continue
        emitted = (x - maximum - rest)[row, :frames][:, states]
        forwards, backwards = _paths(emitted, states), _paths(emitted[::-1, ::-1], states[::-1])[::-1, ::-1]
        losses[row] = -np.logaddexp.reduce(forwards[-1, -2:]) if len(emitted) else np.inf if len(own) else 0
        if losses[row] != np.inf:
            by_state = np.where(forwards == -np.inf, 0, np.exp(forwards + backwards - emitted + losses[row]))
            shares[:, 0], shares[:, 1:] = by_state[:, ::2].sum(1), by_state[:, 1::2]
    return [losses, np.concatenate([maximum, rest], -1), occupancy]


def _reference_grad(x: Any, labels: Any, d_losses: Any, log_sum: Any, occupancy: Any, blank: int) -> list[np.ndarray]:
    classes = np.concatenate([np.full((len(x), 1), blank), np.where(labels == blank, -1, labels)], 1)
    total = occupancy.sum(-1, keepdims=True)
    expected = np.where(total == 0, 0, total * np.exp(x - log_sum[..., :1] - log_sum[..., 1:]))
    return [(expected - occupancy @ (classes[..., None] == np.arange(x.shape[2]))) * d_losses[:, None, None]]


def _log_add(*terms: Value) -> Value:
    g = terms[0].builder
    stack = g.Concat(*(term[None] for term in terms), axis=0)
    top = stack.max(0)
    return top + g.Log(g.Exp(stack - top).sum(0))


def _shifted(x: Value, distance: int, fill: Any) -> Value:
    """Along axis 1, towards the end if `distance` is positive."""
    margin = idioms.full(x.builder.vector(size_of(x, 0), abs(distance)), fill, x)
    if distance > 0:
        return x.builder.Concat(margin, x, axis=1)[:, :-distance]
    return x.builder.Concat(x, margin, axis=1)[:, -distance:]


def _walk(start: Value, emitted: Value, live: Value, skips: Value, direction: int) -> list[Value]:
    """The last log probabilities, and those of each frame. Tensors in time are [frames, rows, states]."""
    g = start.builder

    def turn(before: Value, own: Value, is_live: Value) -> list[Value]:
        leap = g.Where(skips, _shifted(before, 2 * direction, _NEVER), _NEVER)
        now = g.Max(_log_add(before, _shifted(before, direction, _NEVER), leap) + own, _NEVER)
        return [g.Where(is_live, now, before), g.Where(is_live, now, _NEVER)]

    backwards = int(direction < 0)
    order = {"scan_input_directions": [backwards] * 2, "scan_output_directions": [backwards]}
    return g.node("Scan", [start, emitted, live], {"body": turn, "num_scan_inputs": 2, **order}, 2).outputs


def _decompose(x: Value, labels: Value, lengths: Value | None, blank: int) -> list[Value]:
    g, x, labels = x.builder, idioms.widen(idioms.with_rank(x, 3)), idioms.with_rank(labels, 2)
    maximum = x.max(2, keepdims=True)
    rest = g.Log(g.Exp(x - maximum).sum(2, keepdims=True))
    padded = g.Concat(labels, idioms.full(g.vector(size_of(x, 0), 1), -1, labels), axis=1)
    is_label = g.CumSum((padded < 0).astype(dtypes.INT64), 1).equal(0)
    is_bad = is_label & (padded.equal(blank) | (padded >= size_of(x, 2)))
    fault = g.Where(is_bad.astype(dtypes.INT64).sum(1, keepdims=True) > 0, g.operand(np.nan, x), 0)
    places, end = idioms.arange(size_of(padded, 1) * 2), is_label.astype(dtypes.INT64).sum(1, keepdims=True) * 2
    states = g.Where(g.Mod(places, 2).equal(1), g.Where(is_label & ~is_bad, padded, blank)[:, places / 2], blank)
    chosen = g.Expand(states[:, None], g.vector(shape_of(x, 0, 2), shape_of(places)))
    # One more frame, which counts for nothing, gives Scan something to do.
    emitted = idioms.pad(g.GatherElements(x - maximum - rest, chosen, axis=2), [0], [1], [1]).transpose(1, 0, 2)
    emitted, frames = g.Where(places <= end, g.Max(emitted, _NEVER), _NEVER), size_of(x, 1)
    limits = frames if lengths is None else g.Min(idioms.with_rank(lengths, 1), frames)
    live = (idioms.arange(frames + 1)[:, None] < idioms.expand(limits, size_of(x, 0)))[:, :, None]
    never = g.operand(_NEVER, x)
    starts = [g.Where(places.equal(at), 0, never) for at in (end * 0, end)]
    last, forwards = _walk(starts[0], emitted, live, ~states.equal(_shifted(states, 2, -1)), 1)
    backwards = _walk(starts[1], emitted, live, ~states.equal(_shifted(states, -2, -1)), -1)[1]
    total = _log_add(*(g.GatherElements(each, end, axis=1) for each in (last, _shifted(last, 1, _NEVER))))
    has_path = total > _NEVER / 2
    by_state = masked(g.Exp(g.Min(forwards + backwards - emitted - total, 1)), has_path & (forwards > _NEVER / 2))
    by_state = (by_state + masked(fault, live & (places <= end)))[:-1].transpose(1, 0, 2)
    occupancy = g.Concat(by_state[:, :, ::2].sum(2, keepdims=True), by_state[:, :, 1:-1:2], axis=2)
    return [(g.Where(has_path, -total, np.inf) + fault)[:, 0], g.Concat(maximum, rest, axis=2), occupancy]


def _decompose_grad(x: Any, labels: Any, d_losses: Any, log_sum: Any, occupancy: Any, blank: int) -> list[Value]:
    g, x, labels = x.builder, idioms.widen(idioms.with_rank(x, 3)), idioms.with_rank(labels, 2)
    log_sum, occupancy = idioms.with_rank(log_sum, 3), idioms.with_rank(occupancy, 3)
    first = idioms.full(g.vector(size_of(x, 0), 1), blank, labels)
    classes = g.Concat(first, g.Where(labels.equal(blank), -1, labels), axis=1)
    total = occupancy.sum(2, keepdims=True)
    expected = masked(total * g.Exp(x - log_sum[:, :, :1] - log_sum[:, :, 1:]), ~total.equal(0))
    taken = occupancy @ classes[:, :, None].equal(idioms.arange(size_of(x, 2))).astype(x)
    return [(expected - taken) * d_losses.reshape(size_of(x, 0), 1, 1)]


_SCORED = (Port("X"), Port("Labels", types=_INTEGERS))
CTC = define(
    "Ctc",
    INTERNAL_DOMAIN,
    inputs=(*_SCORED, Port("Lengths", True, _INTEGERS)),
    outputs=(Port("Losses", types=_WIDE), Port("LogSumExp", True, _WIDE), Port("Occupancy", True, _WIDE)),
    attributes={"blank": 0},
    check=_check,
    shapes=_shapes,
    reference=_reference,
    decompose=_decompose,
    sized_by=(),
    autocast="follows",
)

CTC_GRAD = define(
    "CtcGrad",
    INTERNAL_DOMAIN,
    inputs=(*_SCORED, *(Port(name, types=_WIDE) for name in ("dLosses", "LogSumExp", "Occupancy"))),
    outputs=(Port("dX"),),
    attributes={"blank": 0},
    check=_check_grad,
    reference=_reference_grad,
    decompose=_decompose_grad,
    sized_by=(),
)


@rule("Ctc", INTERNAL_DOMAIN)
def _gradient(node: Node, d_losses: Value | None, *others: Value | None) -> Gradients:
    if d_losses is None or any(each is not None for each in others):
        return NotImplemented
    inputs = (*node.inputs[:2], d_losses, *node.outputs[1:])
    return CTC_GRAD(*inputs, blank=node.attribute("blank"), name=f"{node.name}_grad")
