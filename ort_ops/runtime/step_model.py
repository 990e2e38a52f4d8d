"""Fits a step to the back end that runs it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ort_ops.graph import dtypes, export
from ort_ops.graph.operator import INTERNAL_DOMAIN
from ort_ops.graph.value import Value
from ort_ops.passes import in_place
from ort_ops.passes.normalise import normalise
from ort_ops.runtime import backends, libraries
from ort_ops.runtime.session import Session, open_session, start
from ort_ops.runtime.state import NEXT

_FATAL_ONLY = 4


@dataclass(frozen=True)
class Placement:
    backend: str
    threads: int | None
    providers: Any

    @property
    def has_own_kernels(self) -> bool:
        """Whether our kernels run on the device that holds the state."""
        names = backends.provider_names(self.providers)
        return (
            names[0] == backends.CUDA if self.backend == "cuda" else self.backend == "cpu" and names == [backends.CPU]
        )

    def options(self) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.threads or 0
        options.use_deterministic_compute = True
        options.enable_mem_pattern = False  # it would keep a plan for every shape of batch ever seen
        options.enable_mem_reuse = False  # it would hold a buffer from one user until the next
        options.log_severity_level = _FATAL_ONLY  # it would log each error that we raise
        return options


class StepModel:
    """A step in a builder, from which sessions are opened."""

    def __init__(self, model: ir.Model, placement: Placement) -> None:
        program = normalise(model)
        self.builder, self.outputs, self._placement = program.builder, program.outputs, placement
        self._ir_version = model.ir_version

    @property
    def loss_type(self) -> np.dtype:
        return (self.outputs["loss"].dtype or dtypes.FLOAT).numpy()

    def in_place(self, names: Collection[str]) -> set[str]:
        """Those of the state's tensors whose next values can be written over them."""
        if not self._placement.has_own_kernels:
            return set()
        g, outputs = self.builder, list(self.outputs.values())
        pairs = {name: (g.inputs[name], self.outputs[NEXT + name]) for name in names}
        return in_place.overwritable(export.live_nodes(g.nodes, outputs)[0], pairs, outputs)

    def open(
        self, options: ort.SessionOptions, providers: Sequence[Any], more_outputs: Mapping[str, Value] | None = None
    ) -> Session:
        """A session of the graph as it now stands."""
        g, placement, outputs = self.builder, self._placement, {**self.outputs, **(more_outputs or {})}
        # The step is fused already, and its order of nodes is what keeps memory low.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        nodes, is_native = g.nodes, placement.backend in libraries.NATIVE
        try:
            if is_native:
                g.nodes = in_place.merge_repeats(export.live_nodes(nodes, outputs.values())[0])
            model = export.to_model(g, outputs, bare_domain=INTERNAL_DOMAIN)
        finally:
            g.nodes = nodes
        model.ir_version = max(model.ir_version, self._ir_version)
        if not is_native:
            return open_session(model, placement.backend, options, providers=providers)
        libraries.register(options, placement.backend)
        return start(model, placement.backend, options, providers)
