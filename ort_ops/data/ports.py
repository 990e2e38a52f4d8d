"""The inputs of a batch, and which of them are ragged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir

from ort_ops.errors import ModelError
from ort_ops.ir import Value, dims
from ort_ops.ragged import names
from ort_ops.target import Target


@dataclass(frozen=True)
class Port:
    """An input of the batch."""

    name: str
    dtype: np.dtype
    shape: dims.Shape | None
    target: Target | None
    # The inputs that split its rows into sequences: its own offsets, or else the leader's.
    levels: tuple[str, ...] = ()
    # An earlier ragged input, or any if this has no offsets, whose number of rows has the same name.
    leader: str | None = None

    @property
    def fixed_rows(self) -> int | None:
        return self.shape[0] if self.shape and isinstance(self.shape[0], int) else None

    @property
    def given_levels(self) -> list[str]:
        """The names under which data holds its offsets."""
        return [names.of_level(self.name, level) for level in range(len(self.levels))]


def cannot_feed(name: str) -> str:
    return f"A Trainer feeds only tensors of numbers, which the input {name!r} is not. Cut off what converts it."


def ports_of(inputs: Mapping[str, Value], targets: Sequence[Target]) -> dict[str, Port]:
    by_name = {target.name: target for target in reversed(targets)}
    ports: dict[str, Port] = {}
    for name, value in inputs.items():
        if value.container is not None or value.dtype is None or value.dtype == onnx_ir.DataType.STRING:
            raise ModelError(cannot_feed(name))
        sizes = value.shape and tuple(dims.of_input(getattr(size, "name", size)) for size in value.shape)
        ports[name] = Port(name, value.dtype.numpy(), sizes, by_name.get(name), tuple(names.of_levels(name, inputs)))
    leaders = {port.shape[0]: port for port in reversed(ports.values()) if port.levels and port.shape}
    return {name: _following(port, leaders) for name, port in ports.items()}


def _following(port: Port, leaders: dict[dims.Dim, Port]) -> Port:
    leader = leaders.get(port.shape[0]) if port.shape and port.fixed_rows is None else None
    if leader is None or leader is port or len(port.levels) not in (0, len(leader.levels)):
        return port
    return replace(port, levels=port.levels or leader.levels, leader=leader.name)
