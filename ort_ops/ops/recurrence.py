"""Recurrence: the part of an LSTM or GRU layer that runs through time, in one or two directions."""

from typing import Any

from ort_ops.ir import Gradients, Node, Shape, Value, define, dims, idioms, rule
from ort_ops.ir.idioms import size_of
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape
from ort_ops.ops.batch_product import BATCH_PRODUCT
from ort_ops.ops.recurrence_formulas import Formulas

_WIDE, _LENGTHS = ("wide",), Port("Lengths", True, ("int64",))
_ATTRIBUTES = {"gru": 0, "reverse": 0, "tf32": 0}


class _Sizes:
    def __init__(self, name: str, timed: Any, weights: Any, lengths: Any, gru: int, **_: int) -> None:
        check_rank(name, timed, 3)
        check_rank("R", weights, 3)
        shapes: list[Shape] = [dims.unknown(3) if each.shape is None else each.shape for each in (timed, weights)]
        (self.steps, self.batch), (self.directions, self.hidden) = shapes[0][:2], shapes[1][::2]
        self.gates, self.state = 3 if gru else 4, (self.directions, self.batch, self.hidden)
        allowed = min(max(self.directions, 1), 2) if isinstance(self.directions, int) else self.directions
        check_same_shape("R", weights, "a layer", (allowed, dims.product([self.gates, self.hidden]), self.hidden))
        check_same_shape("Lengths", lengths, "the batch", (self.batch,))

    def timed(self, gates: int) -> Shape:
        return self.steps, self.batch, dims.product([self.directions, gates, self.hidden])

    def saved(self, gates: int) -> Shape:
        return self.directions, self.steps, self.batch, dims.product([gates, self.hidden])


def _shapes(x: Any, weights: Any, hidden: Any, memory: Any, bias: Any, lengths: Any, **attributes: int) -> list[Shape]:
    sizes = _Sizes("X", x, weights, lengths, **attributes)
    check_same_shape("X", x, "the gates", sizes.timed(sizes.gates))
    check_same_shape("Hidden", hidden, "the state", sizes.state)
    check_same_shape("Memory", memory, "the state", sizes.state)
    check_same_shape("Bias", bias, "a layer", (sizes.directions, sizes.hidden))
    return [sizes.timed(1), sizes.state, sizes.state, sizes.saved(1), sizes.saved(1), sizes.saved(4)]


def _shapes_grad(d_y: Any, weights: Any, *others: Any, **attributes: int) -> list[Shape]:
    d_hidden, d_memory, memories, gates, lengths = others
    sizes = _Sizes("dY", d_y, weights, lengths, **attributes)
    check_same_shape("dY", d_y, "the output", sizes.timed(1))
    check_same_shape("dLastHidden", d_hidden, "the state", sizes.state)
    check_same_shape("dLastMemory", d_memory, "the state", sizes.state)
    check_same_shape("Memories", memories, "the history", sizes.saved(1))
    check_same_shape("Gates", gates, "the history", sizes.saved(4))
    return [sizes.timed(sizes.gates), sizes.saved(sizes.gates), sizes.state, sizes.state]


def _forward(x: Any, weights: Any, *others: Any, **attributes: int) -> list[Any]:
    return Formulas(x, weights, others[-1], **attributes).forward(*others[:-1])


def _backward(d_y: Any, weights: Any, *others: Any, **attributes: int) -> list[Any]:
    return Formulas(d_y, weights, others[-1], **attributes).backward(*others[:-1])


# Memory is an LSTM's cell, and a GRU's hidden state before it is rounded. Only a GRU reads Bias.
RECURRENCE = define(
    "Recurrence",
    INTERNAL_DOMAIN,
    inputs=(Port("X"), Port("R"), Port("Hidden"), Port("Memory", types=_WIDE), Port("Bias", types=_WIDE), _LENGTHS),
    outputs=(
        *(Port("Y"), Port("LastHidden"), Port("LastMemory", types=_WIDE)),
        *(Port("Hiddens"), Port("Memories", types=_WIDE), Port("Gates")),
    ),
    attributes=_ATTRIBUTES,
    check=_shapes,
    shapes=_shapes,
    reference=_forward,
    decompose=_forward,
    sized_by=(),
    autocast="always",
)

RECURRENCE_GRAD = define(
    "RecurrenceGrad",
    INTERNAL_DOMAIN,
    inputs=(
        *(Port("dY"), Port("R")),
        *(Port(name, types=_WIDE) for name in ("dLastHidden", "dLastMemory", "Memories")),
        *(Port("Gates"), _LENGTHS),
    ),
    outputs=(Port("dX"), Port("dRecalled"), Port("dHidden", types=_WIDE), Port("dMemory", types=_WIDE)),
    attributes=_ATTRIBUTES,
    check=_shapes_grad,
    shapes=_shapes_grad,
    reference=_backward,
    decompose=_backward,
    sized_by=(),
)


@rule("Recurrence", INTERNAL_DOMAIN)
def _gradient(node: Node, *given: Value | None) -> Gradients:
    if any(each is not None for each in given[3:]):
        return NotImplemented
    (_, weights, *_, lengths), attributes = RECURRENCE.arguments(node)
    d_y, *d_last = (idioms.zeros_like(y) if d is None else d for y, d in zip(node.outputs[:3], given[:3], strict=True))
    inputs = d_y, weights, *map(idioms.widen, d_last), *node.outputs[4:], lengths
    d_x, d_recalled, d_hidden, d_memory = RECURRENCE_GRAD(*inputs, name=f"{node.name}_grad", **attributes)
    rows = size_of(d_recalled, 1) * size_of(d_recalled, 2)
    slopes, hiddens = (each.reshape(size_of(each, 0), rows, size_of(each, 3)) for each in (d_recalled, node.outputs[3]))
    return [
        d_x,
        lambda: BATCH_PRODUCT(slopes, hiddens, transposed_a=1, tf32=attributes["tf32"])[0],
        d_hidden.astype(d_y),
        d_memory,
        lambda: idioms.widen(slopes[:, :, size_of(hiddens, 2) * 2 :]).sum(1) if attributes["gru"] else None,
    ]
