"""A step's state on a GPU. Steps on a recurring shape of batch are replayed as one CUDA graph, without waiting."""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import onnxruntime as ort

from ort_ops.errors import BackendError
from ort_ops.passes.schedule import fixed_values
from ort_ops.passes.schedule.autocast import allow_tf32
from ort_ops.passes.specialise.size_inputs import PREFIX
from ort_ops.runtime import backends
from ort_ops.runtime.cuda_driver import Gpu, Memory
from ort_ops.runtime.frozen import take_frozen
from ort_ops.runtime.generated import compiled, nvrtc
from ort_ops.runtime.generated.definitions import CUDA_ABILITIES, Generator
from ort_ops.runtime.gpu.capture import CudaGraph, NotCaptured
from ort_ops.runtime.gpu.pool import Pool
from ort_ops.runtime.gpu.replays import Replay, Replays
from ort_ops.runtime.gpu.transfers import Batch, Transfers
from ort_ops.runtime.session import Session
from ort_ops.runtime.state import Feeds, Layout, Outcome, Slot, State, bind_array, fetched, lay_out
from ort_ops.runtime.step_model import Placement, StepModel
from ort_ops.runtime.variants import LOG, Variant, Variants
from ort_ops.step.graph import StepGraph

_MEMORY_OPTIONS = ("gpu_mem_limit", "gpu_device_mem_limit", "gpu_external_alloc")


class GpuState(State):
    def __init__(self, step: StepGraph, arrays: Feeds, placement: Placement) -> None:
        position = backends.provider_names(placement.providers).index(backends.CUDA)
        options = backends.cuda_options(placement.providers)
        gpu = self.gpu = Gpu(int(options.get("device_id", 0)))
        self._device, self._placement = ("cuda", gpu.index), placement
        self._pool = Pool(gpu, placement.has_own_kernels and options.keys().isdisjoint(_MEMORY_OPTIONS))
        options["enable_cuda_graph"] = "0"
        if "gpu_external_alloc" not in options:  # with that, it uses the default stream, which waits for ours
            options["user_compute_stream"] = str(gpu.stream.value)
        self._providers = list(placement.providers)
        self._providers[position] = backends.CUDA, options

        self._frozen: dict[str, tuple[Slot, Memory]] = {}
        model = self._sharing_frozen(step)
        if options.get("use_tf32") in ("1", "True"):
            allow_tf32(model.builder)
        overwritten = model.in_place(arrays)
        self.variants = Variants(model, overwritten, _generator(gpu) if placement.has_own_kernels else None)
        self.layout = Layout(arrays, overwritten, model.loss_type)
        self._block = Memory(gpu, self.layout.size)
        self.address = self._block.address
        self.others: Hashable = None  # the shapes of the other processes' batches
        for name, array in arrays.items():
            self.write(name, array)
        self._transfers = Transfers(gpu, self.layout, placement.backend)
        self._replays: Replays | None = Replays()
        self._keeps_buffers: set[Variant] = set()
        self._captured: set[Variant] = set()
        self._sizes: Memory | None = None  # for steps that are not replayed
        if not placement.has_own_kernels:
            self._session_of(self.variants.stored)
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
        self.gpu.enter()
        self._transfers.deliver(batch)
        replay = None if self._replays is None else self._replays.find((batch.shapes, self.others))
        variant, sizes = (replay and replay.fitted) or self.variants.find(batch.feeds)
        session = self._session_of(variant)
        graph = None if replay is None or variant.obstacle else self._graph(replay, variant, sizes, batch)
        # A variant that has been captured once is known to need nothing of the host after its run has returned.
        waits = graph is None and (variant.obstacle is not None or variant not in self._captured)
        if graph is not None:
            graph.launch()
        else:
            self._run_by_node(session, variant, sizes, batch, waits)
        layout, base = self.layout, self._block.address
        self.gpu.copy(base + layout.state_start, base + layout.shadows_start, layout.shadow_bytes)
        outcome = self._transfers.fetch_results(self._block)
        return Outcome(outcome.wait()) if waits else outcome

    def open(self, graph: StepGraph, is_brief: bool = False) -> Session:
        with self._opening() as options:
            return self._sharing_frozen(graph).open_evaluation(options, self._providers)

    def run(self, session: Session, feeds: Feeds, fetches: Sequence[str]) -> list[np.ndarray]:
        self.gpu.wait()
        with self.gpu.turn:
            binding = self._bind_held(session, fetches)
            for name, array in feeds.items():
                bind_array(binding, name, array)
            session.run_with_iobinding(binding)
            return fetched(binding, len(fetches))

    @contextmanager
    def _opening(self) -> Iterator[ort.SessionOptions]:
        options = self._placement.options()
        self.gpu.wait()  # loading writes to the pool
        with self.gpu.turn, self._pool.lent_through(options):
            yield options

    def _sharing_frozen(self, graph: StepGraph) -> StepModel:
        for name, tensor in take_frozen(graph.builder).items():
            if name not in self._frozen:
                array, memory = tensor.numpy(), Memory(self.gpu, tensor.nbytes)
                memory.write(0, array)
                self._frozen[name] = Slot(0, array.dtype, array.shape), memory
        return StepModel(graph, self._placement)

    def _session_of(self, variant: Variant) -> Session:
        if variant.session is None:
            with self._opening() as options:
                variant.session = variant.open(lambda model: model.open_step(options, self._providers))
            g, hosted = variant.g, variant.session.host_inputs.difference(variant.recipes)
            if not self._pool.works:
                self._give_up_graphs(variant, "they need the cuda back end with its own memory pool")
            elif variant.batch is None:
                self._give_up_graphs(variant, "the step is not specialised")
            elif (node := fixed_values.obstacle(g, g.nodes)) is not None:
                self._give_up_graphs(variant, f"{node} may do other work on each batch")
            elif hosted:
                self._give_up_graphs(variant, f"a node reads {min(hosted)!r} on the host")
            if any(node.is_a("Gemm", "Conv", "ConvTranspose") and node.optional(2) is not None for node in g.nodes):
                self._keeps_buffers.add(variant)
        return variant.session

    def _give_up_graphs(self, variant: Variant, reason: str) -> None:
        LOG.info("Steps run without CUDA graphs: %s.", reason)
        variant.obstacle = reason

    def _run_by_node(self, session: Session, variant: Variant, sizes: Feeds, batch: Batch, waits: bool) -> None:
        # A kernel of ONNX Runtime may move a buffer of its own when it meets another shape.
        if self._replays is not None and variant in self._keeps_buffers:
            self._replays.drop_graphs()
        self._sizes = self._on_device(session, sizes, self._sizes)
        with self.gpu.turn:
            binding = self._binding(session, variant, batch, sizes, self._sizes)
            session.run_with_iobinding(binding, None if waits else _without_waiting())

    def _binding(self, session: Session, variant: Variant, batch: Batch, sizes: Feeds, memory: Memory) -> ort.IOBinding:
        # Binding copies an input that the host needs, and then has to be done for each step.
        if variant.binding is None or not session.host_inputs.issubset({*batch.feeds, *sizes}):
            variant.binding = self._bind_step(session)
        self._bind_batch(session, variant.binding, batch, sizes, memory)
        return variant.binding

    def _on_device(self, session: Session, sizes: Feeds, memory: Memory | None) -> Memory:
        """A block with those of these arrays that the device reads: `memory`, if that is large enough."""
        slots, size = lay_out(sizes)
        memory = Memory(self.gpu, size) if memory is None or memory.size < size else memory
        if not session.host_inputs.issuperset(sizes):
            block = np.zeros(size, np.uint8)
            for name, array in sizes.items():
                slots[name].within(block)[...] = array
            memory.start_writing(0, block)
        return memory

    def _graph(self, replay: Replay, variant: Variant, sizes: Feeds, batch: Batch) -> CudaGraph | None:
        session = variant.session
        assert self._replays is not None and session is not None
        # A graph holds the batch's address, and writes to whatever was free in the pool.
        if (conditions := (self._transfers.inputs.address, self._pool.fingerprint())) != self._captured_with:
            self._replays.drop_graphs()
            self._captured_with = conditions
        if replay.graph is None:
            replay.fitted = variant, sizes
            replay.sizes = self._on_device(session, sizes, replay.sizes)
            try:
                with self.gpu.turn:
                    binding = self._binding(session, variant, batch, sizes, replay.sizes)
                    replay.graph = CudaGraph(self.gpu, partial(session.run_with_iobinding, binding, _without_waiting()))
                self._captured.add(variant)
            except NotCaptured as reason:
                self._give_up_graphs(variant, str(reason))
        return replay.graph

    def _bind_held(self, session: Session, fetches: Sequence[str]) -> ort.IOBinding:
        """A binding of the state and the frozen weights, whose first outputs go to the host."""
        binding = session.io_binding()
        if any(not name.startswith(PREFIX) for name in session.host_inputs):
            self.gpu.wait()
        for port in session.get_inputs():
            if port.name in self.layout.state or port.name in self._frozen:
                slot, memory = self._frozen.get(port.name) or (self.layout.state[port.name], self._block)
                binding.bind_input(port.name, *slot.at(self._device, memory.address))
        for name in fetches:
            binding.bind_output(name, "cpu")
        return binding

    def _bind_step(self, session: Session) -> ort.IOBinding:
        binding = self._bind_held(session, ())
        for port in session.get_outputs():
            binding.bind_output(port.name, *self.layout.outputs[port.name].at(self._device, self.address))
        return binding

    def _bind_batch(self, session: Session, binding: ort.IOBinding, batch: Batch, sizes: Feeds, memory: Memory) -> None:
        """Bind each array, or its copy on the device, as the session wants it."""
        for arrays, slots, block in (
            (batch.feeds, batch.slots, self._transfers.inputs),
            (sizes, lay_out(sizes)[0], memory),
        ):
            for name, array in arrays.items():
                if name in session.host_inputs:
                    bind_array(binding, name, array)
                else:
                    binding.bind_input(name, *slots[name].at(self._device, block.address))


def _without_waiting() -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def _generator(gpu: Gpu) -> Generator | None:
    try:
        nvrtc.library()
    except BackendError as error:
        warnings.warn(f"Steps run unfused, and so more slowly: {error}", stacklevel=5)
        return None
    return Generator(CUDA_ABILITIES, partial(compiled.functions, gpu))
