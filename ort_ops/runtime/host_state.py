"""A step's state in the host's memory."""

from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from ort_ops.ir import Value
from ort_ops.ir.queries import readers
from ort_ops.runtime import backends
from ort_ops.runtime.frozen import take_frozen
from ort_ops.runtime.generated import definitions
from ort_ops.runtime.session import Session
from ort_ops.runtime.state import ALIGNMENT, HOST, Feeds, Layout, Outcome, State, bind_array, fetched
from ort_ops.runtime.step_model import Placement, StepModel
from ort_ops.runtime.variants import Variant, Variants
from ort_ops.step.graph import StepGraph


class HostState(State):
    def __init__(self, step: StepGraph, arrays: Feeds, placement: Placement) -> None:
        self._placement, self._frozen = placement, dict[str, np.ndarray]()
        model = self._sharing_frozen(step)
        self._brief_has_run = False
        overwritten = model.in_place(arrays)
        self.layout = Layout(arrays, overwritten, model.loss_type)
        self.variants = Variants(model, overwritten, definitions.ON_THE_CPU)
        block = np.empty(self.layout.size + ALIGNMENT, np.uint8)
        self._block = block[-block.ctypes.data % ALIGNMENT :]
        self.address = self._block.ctypes.data
        for name, array in arrays.items():
            self.write(name, array)
        if not placement.has_own_kernels:
            self._session_of(self.variants.stored)

    def read(self, name: str) -> np.ndarray:
        return self.layout.state[name].within(self._block).copy()

    def write(self, name: str, array: np.ndarray) -> None:
        self.layout.state[name].within(self._block)[...] = array

    def upload(self, feeds: Feeds) -> Feeds:
        return feeds

    def advance(self, batch: Feeds) -> Outcome:
        (variant, sizes), layout = self.variants.find(batch), self.layout
        session = self._session_of(variant)
        # Binding copies an input that another device needs, and then has to be done for each step.
        if variant.binding is None or backends.provider_names(self._placement.providers) != [backends.CPU]:
            variant.binding = self._bind_step(session)
        for name, array in (*batch.items(), *sizes.items()):
            bind_array(variant.binding, name, array)
        options = None
        if self._brief_has_run:  # the next brief run then has the step's memory to work in
            options, self._brief_has_run = ort.RunOptions(), False
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        session.run_with_iobinding(variant.binding, options)
        shadows = self._block[layout.shadows_start : layout.state_start]
        self._block[layout.state_start : layout.state_start + layout.shadow_bytes] = shadows
        return Outcome(layout.read_results(self._block))

    def open(self, graph: StepGraph, is_brief: bool = False) -> Session:
        options = self._placement.options()
        options.enable_cpu_mem_arena = not is_brief
        return self._sharing_frozen(graph).open_evaluation(options, self._placement.providers)

    def run(self, session: Session, feeds: Feeds, fetches: Sequence[str]) -> list[np.ndarray]:
        binding = self._bind_state(session)
        self._brief_has_run |= not session.get_session_options().enable_cpu_mem_arena
        for name, array in feeds.items():
            bind_array(binding, name, array)
        for name in fetches:
            binding.bind_output(name, "cpu")
        session.run_with_iobinding(binding)
        return fetched(binding, len(fetches))

    def _sharing_frozen(self, graph: StepGraph) -> StepModel:
        """ONNX Runtime's own products are faster on a constant, which they pack beforehand."""

        def suits(weight: Value) -> bool:
            users = readers(weight)
            return self._placement.has_own_kernels and all(n.operator or n.is_a("Gather", "Reshape") for n in users)

        for name, tensor in take_frozen(graph.builder, suits).items():
            if name not in self._frozen:
                self._frozen[name] = np.require(tensor.numpy(), requirements=["C", "A"])
        return StepModel(graph, self._placement)

    def _bind_state(self, session: Session) -> ort.IOBinding:
        binding, base = session.io_binding(), self._block.ctypes.data
        for port in session.get_inputs():
            if port.name in self.layout.state:
                binding.bind_input(port.name, *self.layout.state[port.name].at(HOST, base))
            elif port.name in self._frozen:
                bind_array(binding, port.name, self._frozen[port.name])
        return binding

    def _session_of(self, variant: Variant) -> Session:
        if variant.session is None:
            placement = self._placement
            variant.session = variant.open(lambda model: model.open_step(placement.options(), placement.providers))
        return variant.session

    def _bind_step(self, session: Session) -> ort.IOBinding:
        binding, base = self._bind_state(session), self._block.ctypes.data
        for port in session.get_outputs():
            binding.bind_output(port.name, *self.layout.outputs[port.name].at(HOST, base))
        return binding
