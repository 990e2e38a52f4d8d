"""A model's forward pass alone, as precisely as ONNX Runtime can compute it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir

from ort_ops.errors import BackendError, ModelError
from ort_ops.ir import dtypes
from ort_ops.onnx_io import files
from ort_ops.passes.program import through_graph
from ort_ops.passes.schedule import lower
from ort_ops.runtime.session import open_session
from ort_ops.testing.running import FLOAT_TYPES, Feeds, quiet_options, run

_TYPE_ATTRIBUTES = ("to", "dtype", "softmax_precision")


def parts(value: Any) -> list[Any]:
    """A tensor, or a sequence of them, as a list of arrays."""
    return value if isinstance(value, list) else [value]


def has_floats(value: Any) -> bool:
    return bool(parts(value)) and all(isinstance(a, np.ndarray) and a.dtype.name in FLOAT_TYPES for a in parts(value))


def flat(value: Any) -> np.ndarray:
    return np.concatenate([array.astype(np.float64).ravel() for array in parts(value)])


def shaped(vector: np.ndarray, like: Any, dtype: Any = None) -> Any:
    """Undo `flat`."""
    pieces = np.split(vector, np.cumsum([array.size for array in parts(like)])[:-1])
    arrays = [piece.reshape(a.shape).astype(dtype or a.dtype) for piece, a in zip(pieces, parts(like), strict=True)]
    return arrays if isinstance(like, list) else arrays[0]


def _widen(message: Any, narrow: Sequence[int], wide: onnx_ir.DataType) -> None:
    """Change the float types throughout a protobuf."""
    if isinstance(message, onnx.TensorProto):
        if message.data_type in narrow:
            array = onnx.numpy_helper.to_array(message).astype(wide.numpy())
            message.CopyFrom(onnx.numpy_helper.from_array(array, message.name))
    elif isinstance(message, onnx.TypeProto.Tensor) and message.elem_type in narrow:
        message.elem_type = wide
    elif isinstance(message, onnx.AttributeProto) and message.name in _TYPE_ATTRIBUTES and message.i in narrow:
        message.i = wide
    else:
        for field, value in message.ListFields():
            for child in ([value] if hasattr(value, "ListFields") else value) if field.message_type else ():
                _widen(child, narrow, wide)


class Oracle:
    """Runs in float64 if ONNX Runtime has the kernels, else in float32. Any of `variables` can be fed."""

    def __init__(
        self, source: files.ModelSource, feeds: Feeds, variables: Sequence[str], outputs: Sequence[str]
    ) -> None:
        model = files.load(source)
        model = through_graph(model, lower.lower) if lower.uses_our_operators(model) else model
        model.ir_version = max(model.ir_version, 4)
        graph, self._feeds = model.graph, dict(feeds)
        for name in (name for name in variables if name not in feeds):
            value = graph.initializers.pop(name)
            assert value.const_value is not None
            self._feeds[name], value.const_value = value.const_value.numpy(), None
            value.type, value.shape = (
                onnx_ir.TensorType(dtypes.parse(self._feeds[name].dtype)),
                onnx_ir.Shape(self._feeds[name].shape),
            )
            graph.inputs.extend([value] * (not value.is_graph_input()))
        self.start = {name: self._feeds[name] for name in variables}
        made = {value.name: value for node in graph for value in node.outputs}
        graph.outputs.extend(made[name] for name in outputs if name in made and not made[name].is_graph_output())
        proto = files.to_proto(model)
        for wide, narrow in ((dtypes.DOUBLE, (dtypes.FLOAT, *dtypes.HALVES)), (dtypes.FLOAT, dtypes.HALVES)):
            try:
                self._open(proto, narrow, wide)
                break
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                if wide == dtypes.FLOAT:
                    raise BackendError(f"The model does not run on these feeds: {error}") from error
        self._restarts = not self._repeats(outputs)
        if self._restarts and not self._repeats(outputs):
            raise ModelError("The model draws random numbers, so differences mean nothing. Give its nodes a `seed`.")

    def _open(self, proto: onnx.ModelProto, narrow: Sequence[onnx_ir.DataType], wide: onnx_ir.DataType) -> None:
        self._model = onnx.ModelProto.FromString(proto.SerializeToString())
        _widen(self._model, narrow, wide)
        self._types = {each.numpy(): wide.numpy() for each in narrow}
        self._given = {name: self._widened(value) for name, value in self._feeds.items()}
        self._session, self._restarts = self._new_session(), False
        self.precision = wide.numpy().name if wide == dtypes.DOUBLE or self._is_mixed() else "float64"
        self({})

    def _is_mixed(self) -> bool:
        return any(parts(value)[0].dtype != np.float64 for value in self.start.values())

    def _widened(self, value: Any) -> Any:
        if has_floats(value) and parts(value)[0].dtype in self._types:
            return shaped(flat(value), value, self._types[parts(value)[0].dtype])
        return value

    def _new_session(self) -> Any:
        return open_session(files.load(self._model), "standard", quiet_options(optimise=False))

    def _repeats(self, outputs: Sequence[str]) -> bool:
        first, second = self({}), self({})
        return all(np.array_equal(flat(first[name]), flat(second[name]), equal_nan=True) for name in outputs)

    def rounded(self, name: str, vector: np.ndarray) -> Any:
        """A flat vector as the oracle would be fed it."""
        return shaped(vector, self._given[name])

    def __call__(self, changed: Feeds) -> dict[str, Any]:
        # A seeded generator lives in the session, so only a new session draws the same numbers again.
        return run(self._new_session() if self._restarts else self._session, {**self._given, **changed})
