"""A step's state on a GPU. Steps on a recurring shape of batch are replayed as one CUDA graph, without waiting."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np
import onnx_ir
import onnxruntime as ort

from ort_ops.ir import dtypes
from ort_ops.passes.schedule.autocast import allow_tf32
from ort_ops.runtime import backends
from ort_ops.runtime.cuda_driver import Gpu, Memory
from ort_ops.runtime.gpu.capture import CudaGraph, NotCaptured
from ort_ops.runtime.gpu.pool import Pool
from ort_ops.runtime.gpu.replays import LOG, Replay, Replays, Resolver
from ort_ops.runtime.gpu.transfers import Batch, Transfers
from ort_ops.runtime.session import Session
from ort_ops.runtime.state import Feeds, Layout, Outcome, Slot, State, bind_array, fetched, lay_out
from ort_ops.runtime.step_model import Placement, StepModel
from ort_ops.step.graph import StepGraph

_SHARED_TYPES = (*dtypes.FLOATS, onnx_ir.DataType.INT8, onnx_ir.DataType.UINT8)
_SMALLEST_SHARED = 4096
_MEMORY_OPTIONS = ("gpu_mem_limit", "gpu_device_mem_limit", "gpu_external_alloc")


class GpuState(State):
    def __init__(self, step: StepGraph, arrays: Feeds, placement: Placement) -> None:
        position = backends.provider_names(placement.providers).index(backends.CUDA)
        options = backends.cuda_options(placement.providers)
        gpu = self._gpu = Gpu(int(options.get("device_id", 0)))
        self._device, self._placement = ("cuda", gpu.index), placement
        self._pool = Pool(gpu, placement.has_own_kernels and options.keys().isdisjoint(_MEMORY_OPTIONS))
        options["enable_cuda_graph"] = "0"
        if "gpu_external_alloc" not in options:  # with that, it uses the default stream, which waits for ours
            options["user_compute_stream"] = str(gpu.stream.value)
        self._providers = list(placement.providers)
        self._providers[position] = backends.CUDA, options

        self._frozen: dict[str, tuple[Slot, Memory]] = {}
        self._model = self._sharing_frozen(step)
        if options.get("use_tf32") in ("1", "True"):
            allow_tf32(self._model.builder)
        self._resolver = Resolver(self._model)
        self.layout = Layout(arrays, self._model.in_place(arrays), self._model.loss_type)
        self._block = Memory(gpu, self.layout.size)
        for name, array in arrays.items():
            self.write(name, array)
        self._transfers = Transfers(gpu, self.layout)
        self._replays: Replays | None = Replays()
        if not self._pool.works:
            self._give_up_graphs("they need the cuda back end with its own memory pool")
        elif self._resolver.obstacle is not None:
            self._give_up_graphs(f"{self._resolver.obstacle} may do other work on each batch")
        with self._opening() as session_options:
            fixed = self._resolver.values if self._replays else None
            self._whole = self._model.open_step(session_options, self._providers, fixed)
        self._binding: ort.IOBinding | None = None
        self._captured_with: tuple[int, int] | None = None

    @property
    def size(self) -> int:
        """The bytes that tensors take on the device at most."""
        frozen = sum(memory.size for _, memory in self._frozen.values())
        return self._block.size + frozen + self._pool.size + self._transfers.size

    def read(self, name: str) -> np.ndarray:
        slot = self.layout.state[name]
        return self._block.read(slot.offset, np.empty(slot.shape, slot.dtype))

    def write(self, name: str, array: np.ndarray) -> None:
        slot = self.layout.state[name]
        self._block.write(slot.offset, np.asarray(array, slot.dtype).reshape(slot.shape))

    def upload(self, feeds: Feeds) -> Batch:
        return self._transfers.upload(feeds)

    def advance(self, batch: Batch) -> Outcome:
        self._gpu.enter()
        self._transfers.deliver(batch)
        replay = None if self._replays is None else self._replays.find(batch.shapes)
        graph = None if replay is None or replay.memory is None else self._graph(replay, batch)
        if graph is not None:
            graph.launch()
        elif replay is None or self._replays is None:
            self._run_whole(batch)
        elif replay.fixed is None:
            replay.fixed = self._learn_fixed(batch)
        else:
            self._run_resolved(replay, batch)
        layout, base = self.layout, self._block.address
        self._gpu.copy(base + layout.state_start, base + layout.shadows_start, layout.shadow_bytes)
        outcome = self._transfers.fetch_results(self._block)
        return outcome if graph is not None else Outcome(outcome.wait())

    def open(self, graph: StepGraph) -> Session:
        with self._opening() as options:
            return self._sharing_frozen(graph).open_evaluation(options, self._providers)

    def run(self, session: Session, feeds: Feeds, fetches: Sequence[str]) -> list[np.ndarray]:
        self._gpu.wait()
        with self._gpu.turn:
            binding = self._bind_held(session, fetches)
            for name, array in feeds.items():
                bind_array(binding, name, array)
            session.run_with_iobinding(binding)
            return fetched(binding, len(fetches))

    @contextmanager
    def _opening(self) -> Iterator[ort.SessionOptions]:
        options = self._placement.options()
        self._gpu.wait()  # loading writes to the pool
        with self._gpu.turn, self._pool.lent_through(options):
            yield options

    def _sharing_frozen(self, graph: StepGraph) -> StepModel:
        """Large frozen weights become inputs, so that all sessions share one copy."""
        g = graph.builder
        for value, tensor in list(g.initializers.items()):
            if tensor.dtype in _SHARED_TYPES and tensor.size >= _SMALLEST_SHARED:
                if (name := str(value.name)) not in self._frozen:
                    array, memory = tensor.numpy(), Memory(self._gpu, tensor.nbytes)
                    memory.write(0, array)
                    self._frozen[name] = Slot(0, array.dtype, array.shape), memory
                del g.initializers[value]
                g.inputs[name] = value
        return StepModel(graph, self._placement)

    def _give_up_graphs(self, reason: str) -> None:
        LOG.info("Steps run without CUDA graphs: %s.", reason)
        self._replays = None

    def _run_whole(self, batch: Batch) -> None:
        with self._gpu.turn:
            # Binding copies an input that the host needs, and then has to be done for each step.
            is_lasting = self._whole.host_inputs.issubset(batch.feeds)
            if self._binding is None or not is_lasting:
                self._binding = self._bind_step(self._whole)
            self._bind_batch(self._whole, self._binding, batch)
            self._whole.run_with_iobinding(self._binding)

    def _learn_fixed(self, batch: Batch) -> dict[str, np.ndarray]:
        names = list(self._resolver.values)
        with self._gpu.turn:
            binding = self._bind_step(self._whole, names)
            self._bind_batch(self._whole, binding, batch)
            self._whole.run_with_iobinding(binding)
        return dict(zip(names, fetched(binding, len(names)), strict=True))

    @cached_property
    def _resolved(self) -> Session:
        self._resolver.resolve()
        with self._opening() as options:
            return self._model.open_step(options, self._providers)

    def _run_resolved(self, replay: Replay, batch: Batch) -> None:
        """A step that also lets each kernel plan for this shape, which it could not while being captured."""
        session, replays = self._resolved, self._replays
        assert replays is not None
        if hosted := session.host_inputs.difference(self._resolver.sources):
            self._give_up_graphs(f"a node reads {min(hosted)!r} on the host")
            return self._run_whole(batch)
        if self._resolver.keeps_buffers:
            replays.drop_graphs()
        fixed = self._fixed_inputs(replay)
        slots, size = lay_out(fixed)
        block, memory = np.zeros(size, np.uint8), Memory(self._gpu, size)
        for name, array in fixed.items():
            slots[name].within(block)[...] = array
        memory.write(0, block)
        with self._gpu.turn:
            session.run_with_iobinding(self._bind_resolved(fixed, memory, batch))
        replay.memory = memory

    def _graph(self, replay: Replay, batch: Batch) -> CudaGraph | None:
        assert self._replays is not None and replay.memory is not None
        # A graph holds the batch's address, and writes to whatever was free in the pool.
        if (conditions := (self._transfers.inputs.address, self._pool.fingerprint())) != self._captured_with:
            self._replays.drop_graphs()
            self._captured_with = conditions
        if replay.graph is None:
            options, fixed = ort.RunOptions(), self._fixed_inputs(replay)
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
            try:
                with self._gpu.turn:
                    binding = self._bind_resolved(fixed, replay.memory, batch)
                    replay.graph = CudaGraph(self._gpu, partial(self._resolved.run_with_iobinding, binding, options))
            except NotCaptured as reason:
                self._give_up_graphs(str(reason))
        return replay.graph

    def _fixed_inputs(self, replay: Replay) -> dict[str, np.ndarray]:
        return {name: (replay.fixed or {})[source] for name, source in self._resolver.sources.items()}

    def _bind_resolved(self, fixed: Feeds, memory: Memory, batch: Batch) -> ort.IOBinding:
        binding = self._bind_step(self._resolved)
        self._bind_batch(self._resolved, binding, batch)
        self._bind_either(self._resolved, binding, fixed, lay_out(fixed)[0], memory)
        return binding

    def _bind_held(self, session: Session, fetches: Sequence[str]) -> ort.IOBinding:
        """A binding of the state and the frozen weights, whose first outputs go to the host."""
        binding = session.io_binding()
        if session.host_inputs:
            self._gpu.wait()
        for port in session.get_inputs():
            if port.name in self.layout.state or port.name in self._frozen:
                slot, memory = self._frozen.get(port.name) or (self.layout.state[port.name], self._block)
                binding.bind_input(port.name, *slot.at(self._device, memory.address))
        for name in fetches:
            binding.bind_output(name, "cpu")
        return binding

    def _bind_step(self, session: Session, fetches: Sequence[str] = ()) -> ort.IOBinding:
        binding = self._bind_held(session, fetches)
        for name, slot in self.layout.outputs.items():
            binding.bind_output(name, *slot.at(self._device, self._block.address))
        return binding

    def _bind_batch(self, session: Session, binding: ort.IOBinding, batch: Batch) -> None:
        self._bind_either(session, binding, batch.feeds, batch.slots, self._transfers.inputs)

    def _bind_either(
        self, session: Session, binding: ort.IOBinding, arrays: Feeds, slots: Mapping[str, Slot], memory: Memory
    ) -> None:
        """Bind each array, or its copy on the device, as the session wants it."""
        hosted = session.host_inputs
        for name, array in arrays.items():
            if name in hosted:
                bind_array(binding, name, array)
            else:
                binding.bind_input(name, *slots[name].at(self._device, memory.address))
