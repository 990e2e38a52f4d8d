"""A step while it is built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir

from ort_ops.builder import Builder
from ort_ops.ir import Node, Value, ValueCheck, dtypes
from ort_ops.passes.language.caches import is_derived
from ort_ops.step import layout
from ort_ops.step.layout import WEIGHT, Description
from ort_ops.step.objective import Objective, Term
from ort_ops.step.optimisers.link import Part
from ort_ops.step.options import Options
from ort_ops.step.plan import Plan
from ort_ops.target import POSITIONS


@dataclass
class Draft:
    """What the passes hand on beside the graph. Each value here is one of the graph's roots, while it is needed."""

    plan: Plan
    options: Options
    statistics: dict[Value, Value] = field(default_factory=dict)  # the next value of each running statistic
    objective: Objective = field(init=False)
    terms: list[Term] = field(init=False)
    loss: Value = field(init=False)
    checks: list[ValueCheck] = field(init=False)
    read_by_loss: set[Value | None] = field(init=False)  # as the model had them, before any was fused
    forward_nodes: set[Node] = field(init=False)
    parts: list[Part] = field(init=False)  # all that the update knows of the gradients
    agreed: tuple[int, Value] | None = None  # how many of the checks all processes have compared, and their status
    state: dict[str, np.ndarray] = field(default_factory=dict)  # its first values, by input name
    outputs: dict[str, Value] = field(init=False)
    description: Description = field(init=False)

    @property
    def g(self) -> Builder:
        return self.plan.program.builder

    @property
    def precision(self) -> str:
        adaptation = self.plan.adaptation
        return adaptation.precision if adaptation.language else self.options.precision

    @property
    def gradients(self) -> list[Value]:
        return [gradient for part in self.parts for gradient in part.gradients.values()]

    def add_state(self, first: Mapping[str, np.ndarray]) -> None:
        for name, array in first.items():
            self.g.input(name, array.dtype, array.shape)
        self.state |= first

    def hold_as_state(self, weights: Sequence[Value], prefix: str = WEIGHT) -> None:
        """Turn initializers into inputs `weight/<name>`. Half types get a float32 master, lest updates round away."""
        g, stand_ins = self.g, {}
        later, g.nodes = g.nodes, []
        for value in weights:
            name, array = f"{prefix}{value.name}", g.initializers.pop(value).numpy()
            self.add_state({name: array.astype(np.float32) if value.dtype in dtypes.HALVES else array})
            g.inputs.pop(str(value.name), None)
            value.name = value.known = None
            stand_ins[value] = g.inputs[name].astype(value)
        g.replace_all_uses(stand_ins)
        g.nodes += later

    def settle_batch(self) -> tuple[list[str], list[str]]:
        """The inputs that the caller feeds, and those that go, such as caches and what only switched Dropout.

        An initializer that could be overridden becomes a constant.
        """
        g, model = self.g, self.plan.model

        def is_switch(value: onnx_ir.Value) -> bool:
            uses = value.uses()
            return bool(uses) and all(n.op_type == "Dropout" and i == 2 and n.graph is model.graph for n, i in uses)

        unused = [str(value.name) for value in model.graph.inputs if is_switch(value) and not value.is_initializer()]
        if self.plan.adaptation.language:
            unused += [str(value.name) for value in model.graph.inputs if is_derived(str(value.name))]
        gone = set(unused) - {POSITIONS} if self.plan.program.packing else unused
        g.inputs = {name: v for name, v in g.inputs.items() if v not in g.initializers and name not in gone}
        return [name for name in g.inputs if not layout.is_state(name)], unused
