"""Our operators as differentiable PyTorch functions, which `torch.onnx.export` writes as our nodes.

Outside an export they are ordinary PyTorch code, and work on any device.
"""

from typing import Any

import torch
from torch import Tensor

from ort_ops.errors import InputError
from ort_ops.graph import offsets as offset_checks
from ort_ops.graph.operator import Operator, blame
from ort_ops.ops.elementwise_mul import ELEMENTWISE_MUL, line_up
from ort_ops.ops.modified_huber_loss import MODIFIED_HUBER_LOSS
from ort_ops.ops.sequence_expand import SEQUENCE_EXPAND
from ort_ops.ops.smooth_l1_loss import SMOOTH_L1_LOSS

__all__ = ["elementwise_mul", "modified_huber_loss", "sequence_expand", "smooth_l1_loss"]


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


_EAGER: dict[str, Any] = {
    "SmoothL1Loss": _smooth_l1_loss,
    "ModifiedHuberLoss": _modified_huber_loss,
    "ElementwiseMul": _elementwise_mul,
    "SequenceExpand": _sequence_expand,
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
    def forward(ctx: Any, operator: Operator, attributes: dict[str, Any], rank: int, *inputs: Tensor | None) -> Tensor:
        return _EAGER[operator.name](*inputs, **attributes)

    @staticmethod
    def symbolic(g: Any, operator: Operator, attributes: dict[str, Any], rank: int, *inputs: Any) -> Any:
        def omitted() -> Any:
            placeholder = g.op("prim::Constant")
            placeholder.setType(torch._C.OptionalType.ofTensor())
            return placeholder

        typed = {f"{name}_{'f' if isinstance(value, float) else 'i'}": value for name, value in attributes.items()}
        given = [omitted() if value is None else value for value in inputs]
        node = g.op(f"{operator.domain}::{operator.name}", *given, **typed)
        return node.setType(inputs[0].type().with_sizes([None] * rank))


def _call(operator: Operator, inputs: list[Tensor | None], attributes: dict[str, Any]) -> Tensor:
    with blame(operator.name, None):
        _check_types(operator, inputs)
        operator.check(*inputs, **attributes)
        result = _EAGER[operator.name](*inputs, **attributes)
    if not torch.onnx.is_in_onnx_export():
        return result
    # The exporter drops the nodes of `result`, of which only the type and shape are used.
    if torch.jit.is_tracing():
        return _TracedNode.apply(operator, attributes, result.ndim, *inputs)
    name = f"{operator.domain}::{operator.name}"
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=result.dtype, shape=result.shape, version=1)
