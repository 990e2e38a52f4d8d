"""Restates a node from an older opset in the builder's.

Only the operators whose signature or meaning changed are here. ONNX's own converter is not used
because it drops local functions and needs the whole model, weights included, as one ModelProto.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_ops.errors import ModelError
from ort_ops.ir import Graph, Value, dtypes, idioms

OLDEST_READABLE = 7  # also the oldest that ONNX Runtime runs


@dataclass
class Call:
    """A node about to be added."""

    builder: Graph
    op_type: str
    inputs: list[Any]
    attributes: dict[str, Any]
    outputs: int
    # Applied to the new node's outputs to give the old node's.
    finish: Callable[[list[Value]], list[Value]] = list

    def take(self, name: str, default: Any = None) -> Any:
        return self.attributes.pop(name).value if name in self.attributes else default


def _to_inputs(*names: str) -> Callable[[Call], None]:
    def move(call: Call) -> None:
        moved = [call.take(name) for name in names]
        if any(value is not None for value in moved):
            call.inputs[1:] = [list(value) if isinstance(value, Sequence) else value for value in moved]

    return move


def _softmax(call: Call) -> None:
    x, axis = call.inputs[0], call.take("axis", 1)
    call.attributes["axis"] = -1
    if axis != -1 and axis + 1 != x.rank:
        call.inputs[0] = call.builder.Flatten(x, axis=axis)
        call.finish = lambda outputs: [idioms.reshape_like(outputs[0], x)]


def _split(call: Call) -> None:
    if len(call.inputs) < 2 or call.inputs[1] is None:
        call.attributes["num_outputs"] = call.outputs


def _batch_normalization(call: Call) -> None:
    if not call.take("spatial", 1):
        raise ModelError("BatchNormalization with spatial=0 has no newer form. Export the model at a newer opset.")
    if call.outputs > 1:
        call.attributes["training_mode"], call.outputs = 1, 3


def _old_resize(call: Call) -> None:
    g, x = call.builder, call.inputs[0]
    scales = g.constant(list(call.take("scales")), dtypes.FLOAT) if "scales" in call.attributes else call.inputs[1]
    mode = call.take("mode", "nearest")
    call.attributes = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if mode == "nearest" and call.op_type == "Resize" and (scales.known is None or np.any(scales.known < 1)):
        # The old operator rounds down when it enlarges and up when it shrinks.
        x, scales = g.Resize(x, None, g.Max(scales, 1.0), **call.attributes), g.Min(scales, 1.0)
        call.attributes["nearest_mode"] = "ceil"
    call.op_type, call.inputs = "Resize", [x, None, scales]


def _resize(call: Call) -> None:
    if len(call.inputs) > 3 and call.inputs[3] is not None:
        call.inputs[2] = None


def _grid_sample(call: Call) -> None:
    call.attributes["mode"] = call.take("mode", "bilinear").removeprefix("bi")


def _dft(call: Call) -> None:
    call.inputs = [*[*call.inputs, None][:2], call.take("axis", 1)]


def _scan(call: Call) -> None:
    raise ModelError("Scan of opset 8 has no newer form. Export the model at a newer opset.")


def _scatter(call: Call) -> None:
    call.op_type = "ScatterElements"


def _roi_align(call: Call) -> None:
    call.attributes["coordinate_transformation_mode"] = "output_half_pixel"


_LATE_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare".split()

# For each operator, the opsets that changed it and how to get past each.
_CHANGES: dict[str, dict[int, Callable[[Call], None]]] = {
    **{f"Reduce{kind}": {18: _to_inputs("axes")} for kind in _LATE_REDUCTIONS},
    **{name: {13: _to_inputs("axes")} for name in ("ReduceSum", "Squeeze", "Unsqueeze")},
    **{name: {13: _softmax} for name in ("Softmax", "LogSoftmax", "Hardmax")},
    "BatchNormalization": {14: _batch_normalization},
    "Clip": {11: _to_inputs("min", "max")},
    "DFT": {20: _dft},
    "Dropout": {12: _to_inputs("ratio")},
    "GridSample": {20: _grid_sample},
    "Pad": {11: _to_inputs("pads", "value")},
    "Resize": {11: _old_resize, 13: _resize},
    "RoiAlign": {16: _roi_align},
    "Scan": {9: _scan},
    "Scatter": {11: _scatter},
    "Slice": {10: _to_inputs("starts", "ends", "axes")},
    "Split": {13: _to_inputs("split"), 18: _split},
    "TopK": {10: lambda call: call.inputs.append([call.take("k")])},
    "Upsample": {10: _old_resize},
}


def upgrade(call: Call, version: int) -> None:
    """Rewrite, in place, a call that was written for this opset."""
    if version < OLDEST_READABLE:
        raise ModelError(f"The model has opset {version}, but {OLDEST_READABLE} is the oldest that can be read.")
    for changed_in, change in _CHANGES.get(call.op_type, {}).items():
        if version < changed_in <= call.builder.opsets[""]:
            change(call)
