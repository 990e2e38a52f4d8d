"""Fits a step to the back end that runs it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir
import onnxruntime as ort

from ort_ops import collector
from ort_ops.ir import INTERNAL_DOMAIN, dtypes, live_nodes
from ort_ops.ir.inspection import run_passes
from ort_ops.passes.schedule import in_place
from ort_ops.runtime import backends
from ort_ops.runtime.session import Session, lower_for, register_for, start
from ort_ops.step.graph import StepGraph
from ort_ops.step.layout import NEXT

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


def _keep_as_it_is(options: ort.SessionOptions) -> None:
    """For a graph that is fused already, and whose order of nodes is what keeps memory low."""
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED


class StepModel:
    """A linked graph, which this takes over, and from which it opens sessions."""

    def __init__(self, graph: StepGraph, placement: Placement) -> None:
        self._graph, self.builder, self.outputs, self.placement = graph, graph.builder, graph.outputs, placement
        self.profile_prefix: str | None = None  # where its sessions leave the times of their nodes
        self.precision = graph.description.precision
        run_passes({"lower": partial(lower_for, placement.backend)}, self.builder, self.builder)

    def copy(self) -> "StepModel":
        g, twins = self.builder.copy()
        outputs = {name: twins[value] for name, value in self.outputs.items()}
        return StepModel(replace(self._graph, builder=g, outputs=outputs), self.placement)

    @property
    def loss_type(self) -> np.dtype:
        return (self.outputs["loss"].dtype or dtypes.FLOAT).numpy()

    def in_place(self, names: Collection[str]) -> set[str]:
        """Those of the state's tensors whose next values can be written over them, or that the step leaves alone."""
        if not self.placement.has_own_kernels:
            return set()
        pairs = {
            name: (self.builder.inputs[name], self.outputs[NEXT + name])
            for name in names
            if NEXT + name in self.outputs
        }
        return in_place.overwritable(self.builder.nodes, pairs, list(self.outputs.values())) | {*names} - {*pairs}

    @collector.paused()
    def open_step(self, options: ort.SessionOptions, providers: Sequence[Any]) -> Session:
        """A session of the graph as it now stands."""
        _keep_as_it_is(options)
        if self.profile_prefix is not None:
            options.enable_profiling, options.profile_file_prefix = True, self.profile_prefix
        nodes = in_place.merge_repeats(live_nodes(self.builder.nodes, self.outputs.values())[0])
        return self._start(self._graph.to_model(INTERNAL_DOMAIN, nodes), options, providers)

    @collector.paused()
    def open_evaluation(self, options: ort.SessionOptions, providers: Sequence[Any]) -> Session:
        if self._graph.description.is_fused:
            _keep_as_it_is(options)
        return self._start(self._graph.to_model(), options, providers)

    def _start(self, model: onnx_ir.Model, options: ort.SessionOptions, providers: Sequence[Any]) -> Session:
        register_for(self.placement.backend, options)
        return start(model, self.placement.backend, options, providers)
