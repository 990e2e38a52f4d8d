"""Our operators as differentiable PyTorch functions, which `torch.onnx.export` writes as our nodes.

Outside an export they are ordinary PyTorch code, and work on any device.
"""

from typing import Any

import torch
from torch import Tensor

from ort_ops.errors import InputError
from ort_ops.ir.operator import Operator, blame
from ort_ops.ops.elementwise_mul import ELEMENTWISE_MUL, line_up
from ort_ops.ops.modified_huber_loss import MODIFIED_HUBER_LOSS
from ort_ops.ops.sequence_expand import SEQUENCE_EXPAND
from ort_ops.ops.sequence_pool import SEQUENCE_POOL
from ort_ops.ops.sequence_repeat import SEQUENCE_REPEAT, check_arrays
from ort_ops.ops.sequence_softmax import SEQUENCE_SOFTMAX
from ort_ops.ops.smooth_l1_loss import SMOOTH_L1_LOSS
from ort_ops.ragged import offsets as offset_checks

__all__ = [
    "elementwise_mul",
    "modified_huber_loss",
    "sequence_expand",
    "sequence_pool",
    "sequence_repeat",
    "sequence_softmax",
    "smooth_l1_loss",
]


def smooth_l1_loss(
    x: Tensor,
    y: Tensor,
    inside_weight: Tensor | None = None,
    outside_weight: Tensor | None = None,
    *,
    sigma: float = 1.0,
) -> Tensor:
    """The loss of each row, as [N, 1]. PyTorch's `beta` is 1 / sigma²."""
    return _call(SMOOTH_L1_LOSS, [x, y, inside_weight, outside_weight], {"sigma": float(sigma)})


def modified_huber_loss(x: Tensor, y: Tensor) -> Tensor:
    """The loss of each score in `x`, against labels `y` that are 0 or 1."""
    return _call(MODIFIED_HUBER_LOSS, [x, y], {})


def elementwise_mul(x: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
    """`x * y`, with the operand of lower rank starting at `axis` of the other; -1 lines up their ends."""
    return _call(ELEMENTWISE_MUL, [x, y], {"axis": int(axis)})


def sequence_expand(x: Tensor, offsets: Tensor, y: Tensor | None = None) -> Tensor:
    """Row i of `x`, `offsets[i + 1] - offsets[i]` times. Of `y`, only the row count is read."""
    return _call(SEQUENCE_EXPAND, [x, offsets, y], {})


def sequence_pool(x: Tensor, offsets: Tensor, *, mode: str = "sum", pad_value: float = 0.0) -> Tensor:
    """Each sequence's "sum", "mean", "sqrt", "max", "first" or "last", or `pad_value` for an empty one."""
    return _call(SEQUENCE_POOL, [x, offsets], {"mode": mode, "pad_value": float(pad_value)})


def sequence_softmax(x: Tensor, offsets: Tensor) -> Tensor:
    """Softmax over the rows of each sequence of `x`, for each column apart."""
    return _call(SEQUENCE_SOFTMAX, [x, offsets], {})


def sequence_repeat(x: Tensor, offsets: Tensor, repeats: Tensor | int) -> tuple[Tensor, Tensor]:
    """Sequence i of `x`, `repeats[i]` times, and the offsets of the result. A scalar counts for every sequence."""
    counts = repeats if isinstance(repeats, Tensor) else torch.tensor(repeats, device=offsets.device)
    out, out_offsets = _call(SEQUENCE_REPEAT, [x, offsets, counts], {})
    return out, out_offsets


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _smooth_l1_loss(x: Tensor, y: Tensor, inside: Tensor | None, outside: Tensor | None, sigma: float) -> Tensor:
    diff = _widen(x) - _widen(y)
    diff = diff if inside is None else diff * inside
    terms = torch.nn.functional.smooth_l1_loss(diff, torch.zeros_like(diff), reduction="none", beta=sigma**-2)
    terms = terms if outside is None else terms * outside
    return terms.flatten(1).sum(1, keepdim=True).to(x.dtype)


def _modified_huber_loss(x: Tensor, y: Tensor) -> Tensor:
    y = y.detach()
    if _can_read_values() and bool(((y != 0) & (y != 1)).any()):
        labels = y.double().cpu().numpy()
        MODIFIED_HUBER_LOSS.reference(labels, labels)  # raises the message that every back end gives
    v = _widen(x) * (2 * y - 1)
    return torch.where(v < -1, -4 * v, (1 - v.clamp(-1, 1)) ** 2).to(x.dtype)


def _elementwise_mul(x: Tensor, y: Tensor, axis: int) -> Tensor:
    x_shape, y_shape = line_up(tuple(x.shape), tuple(y.shape), axis)
    return x.reshape(x_shape) * y.reshape(y_shape)


def _sequence_expand(x: Tensor, bounds: Tensor, y: Tensor | None) -> Tensor:
    if _can_read_values():
        offset_checks.check_array(bounds.cpu().numpy(), None if y is None else len(y))
    rows = None if y is None or torch.jit.is_tracing() else y.shape[0]
    return x.repeat_interleave((bounds[1:] - bounds[:-1]).to(x.device), dim=0, output_size=rows)


def _as_sequences(x: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as a wide matrix, the offsets on its device, and the number of each row's sequence."""
    if _can_read_values():
        offset_checks.check_array(bounds.cpu().numpy(), len(x))
    bounds = bounds.to(x.device)
    owners = bounds.new_zeros(x.shape[0] + 1).scatter_add(0, bounds[1:], torch.ones_like(bounds[1:])).cumsum(0)[:-1]
    return _widen(x)[..., None].flatten(1), bounds, owners


def _reduce(matrix: Tensor, bounds: Tensor, owners: Tensor, reduction: str, start: float) -> Tensor:
    starts = matrix.new_full((bounds.shape[0] - 1, matrix.shape[1]), start)
    return starts.scatter_reduce(0, owners[:, None].expand_as(matrix), matrix, reduction)


def _sequence_pool(x: Tensor, bounds: Tensor, mode: str, pad_value: float) -> Tensor:
    matrix, bounds, owners = _as_sequences(x, bounds)
    lengths, rows = (bounds[1:] - bounds[:-1])[:, None], x.shape[0]
    padded = torch.cat([matrix, matrix.new_zeros(1, matrix.shape[1])])
    if mode == "max":
        is_peak = (matrix == _reduce(matrix.detach(), bounds, owners, "amax", -torch.inf)[owners]) | matrix.isnan()
        # Counted from the end, so that the first of equal rows wins, and an empty sequence gets the spare row.
        ranks = is_peak * (rows - torch.arange(rows, device=x.device))[:, None]
        pooled = padded.gather(0, rows - _reduce(ranks, bounds, owners, "amax", 0))
    elif mode in ("first", "last"):
        pooled = padded[bounds[:-1] if mode == "first" else bounds[1:] - 1]
    else:
        divisor = lengths.clamp(min=1).to(matrix.dtype) ** {"sum": 0, "mean": 1, "sqrt": 0.5}[mode]
        pooled = _reduce(matrix, bounds, owners, "sum", 0) / divisor
    return torch.where(lengths > 0, pooled, pad_value).reshape(lengths.shape[0], *x.shape[1:]).to(x.dtype)


def _sequence_softmax(x: Tensor, bounds: Tensor) -> Tensor:
    matrix, bounds, owners = _as_sequences(x, bounds)
    powers = (matrix - _reduce(matrix.detach(), bounds, owners, "amax", -torch.inf)[owners]).exp()
    return (powers / _reduce(powers, bounds, owners, "sum", 0)[owners]).reshape(x.shape).to(x.dtype)


def _sequence_repeat(x: Tensor, bounds: Tensor, repeats: Tensor) -> tuple[Tensor, Tensor]:
    if _can_read_values():
        check_arrays(bounds.cpu().numpy(), repeats.cpu().numpy(), len(x))
    originals = torch.repeat_interleave(repeats.to(bounds.device).expand(bounds.shape[0] - 1))
    lengths = (bounds[1:] - bounds[:-1])[originals]
    out_bounds = torch.cat([bounds.new_zeros(1), lengths.cumsum(0)])
    shifts = (bounds[originals] - out_bounds[:-1]).repeat_interleave(lengths).to(x.device)
    return x[shifts + torch.arange(shifts.shape[0], device=x.device)], out_bounds


_EAGER: dict[str, Any] = {
    "SmoothL1Loss": _smooth_l1_loss,
    "ModifiedHuberLoss": _modified_huber_loss,
    "ElementwiseMul": _elementwise_mul,
    "SequenceExpand": _sequence_expand,
    "SequencePool": _sequence_pool,
    "SequenceSoftmax": _sequence_softmax,
    "SequenceRepeat": _sequence_repeat,
}


def _can_read_values() -> bool:
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def _check_types(operator: Operator, inputs: list[Tensor | None]) -> None:
    first: Any = inputs[0]
    if not first.is_floating_point():
        raise InputError(f"X has type {first.dtype}, but needs a float type. Cast it.")
    for port, tensor in zip(operator.inputs, inputs, strict=True):
        allowed = [first.dtype if kind == "T" else torch.int64 for kind in port.types]
        if tensor is not None and "any" not in port.types and tensor.dtype not in allowed:
            raise InputError(
                f"{port.name} has type {tensor.dtype}, but needs {' or '.join(map(str, allowed))}. Cast it."
            )


class _TracedNode(torch.autograd.Function):
    """One of our nodes, for the TorchScript exporter."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, attributes: dict[str, Any], rank: int, *inputs: Tensor | None) -> Any:
        return _EAGER[operator.name](*inputs, **attributes)

    @staticmethod
    def symbolic(g: Any, operator: Operator, attributes: dict[str, Any], rank: int, *inputs: Any) -> Any:
        def omitted() -> Any:
            placeholder = g.op("prim::Constant")
            placeholder.setType(torch._C.OptionalType.ofTensor())
            return placeholder

        kinds = {float: "f", int: "i", str: "s"}
        typed = {f"{name}_{kinds[type(value)]}": value for name, value in attributes.items()}
        given = [omitted() if value is None else value for value in inputs]
        name, out_type = f"{operator.domain}::{operator.name}", inputs[0].type().with_sizes([None] * rank)
        if operator is not SEQUENCE_REPEAT:
            return g.op(name, *given, **typed).setType(out_type)
        out, out_offsets = g.op(name, *given, outputs=2)
        return out.setType(out_type), out_offsets.setType(inputs[1].type().with_sizes([None]))


def _call(operator: Operator, inputs: list[Tensor | None], attributes: dict[str, Any]) -> Any:
    with blame(operator.name, None):
        _check_types(operator, inputs)
        operator.check(*inputs, **attributes)
        result = _EAGER[operator.name](*inputs, **attributes)
    if not torch.onnx.is_in_onnx_export():
        return result
    # The exporter drops the nodes of `result`, of which only the type and shape are used.
    if torch.jit.is_tracing():
        return _TracedNode.apply(
            operator, attributes, (result[0] if isinstance(result, tuple) else result).ndim, *inputs
        )
    name = f"{operator.domain}::{operator.name}"
    if isinstance(result, tuple):
        types, shapes = [each.dtype for each in result], [each.shape for each in result]
        return torch.onnx.ops.symbolic_multi_out(name, inputs, attributes, dtypes=types, shapes=shapes, version=1)
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=result.dtype, shape=result.shape, version=1)
