"""Runs one process's part of each step, in time with the others."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx

from ort_ops.data import batches
from ort_ops.errors import BackendError, InputError
from ort_ops.ir import Value
from ort_ops.runtime import backends
from ort_ops.runtime.gpu.state import GpuState
from ort_ops.runtime.processes import buckets, channels, shards
from ort_ops.runtime.processes.group import Group, end_job
from ort_ops.runtime.processes.keeper import Keeper
from ort_ops.runtime.state import Feeds, Outcome, State
from ort_ops.step import data_parallel
from ort_ops.step.data_parallel import BEFORE, CODES, COUNTS, PLACE, REPORT_SIZE
from ort_ops.step.graph import StepGraph
from ort_ops.trainer.run import Run
from ort_ops.trainer.step_queue import Step
from ort_ops.trainer.stepper import Explainer, Prepared, Stepper, explained

_RUN_FAILED = CODES - 1  # the code of a process whose session raised an error, which it then sends to the others


def is_parallel(run: Run) -> bool:
    return PLACE in run.step.description.batch


def _checksum(arrays: Mapping[str, Any]) -> int:
    return zlib.crc32(repr([(name, zlib.crc32(array.tobytes())) for name, array in arrays.items()]).encode())


def _require_alike(group: Group, run: Run, state: Feeds, backend: str, is_sharded: bool) -> None:
    nodes = onnx.ModelProto.FromString(run.step.to_bytes()).graph.node
    group.require_alike(
        model=_checksum({name: value.const_value for name, value in run.model.graph.initializers.items()}),
        options=(zlib.crc32(b"".join(node.SerializeToString() for node in nodes)), run.seed, backend, is_sharded),
        weights_or_optimiser=_checksum(state),
    )


def _own_gpu(group: Group, providers: Any) -> Any:
    """A scheduler may show each process only one."""
    if "device_id" in backends.cuda_options(providers):
        return providers
    own = backends.cuda_options(providers) | {"device_id": str(group.local_rank % (backends.gpu_count() or 1))}
    return [(backends.CUDA, own), backends.CPU]


def _own_cores(group: Group) -> int:
    """Those that the process may use, shared with the others that may."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    return max(len(cores) // (group.local_size if len(cores) == os.cpu_count() else 1), 1)


def _blaming(group: Group, rank: int, fault: str) -> str:
    return f"In the rows of process {rank}: {fault}" if group.size > 1 else fault


def _explain(group: Group, usual: Explainer, verdict: np.ndarray) -> str | None:
    process, code = divmod(int(verdict[0]), CODES)
    fault = group.hear(process - 1) if code == _RUN_FAILED else usual(np.array([code, *verdict[1:]]))
    return _blaming(group, process - 1, fault) if process and fault else fault


@dataclass
class _Watched(Outcome):
    outcome: Outcome
    group: Group

    is_immediate = False

    def is_ready(self) -> bool:
        return self.outcome.is_ready()

    def wait(self) -> tuple[float, np.ndarray]:
        with self.group.waiting():
            return self.outcome.wait()


class ParallelStepper(Stepper):
    """Before each step the hosts hold a roll call. All else is exchanged inside the step."""

    def __init__(
        self, run: Run, state: Feeds, backend: str, threads: int | None, providers: Any, group: Group, is_sharded: bool
    ) -> None:
        self.group, self._is_sharded = group, is_sharded
        if group.comm is not None:
            backend = group.each(lambda: backends.resolve(backend) if providers is None else backend)[group.rank]
            providers = _own_gpu(group, providers) if backend == "cuda" else providers
            threads = threads or _own_cores(group)
            _require_alike(group, run, state, backend, is_sharded)
            run.identity = group.of(0, run.identity)
        super().__init__(run, state, backend, threads, providers)

    def fed(self) -> dict[str, Value]:
        return {name: value for name, value in super().fed().items() if not name.startswith(data_parallel.PREFIX)}

    def _new_state(self, step: StepGraph, state: Feeds) -> State:
        group, self._names, self._keeper = self.group, list(state), None
        self._owners = shards.owners(self.description.trained, state, group.size) if self._is_sharded else {}
        if group.comm is None:
            buckets.remove_sums(step.builder)
            return super()._new_state(step, state)
        if not self._placement.has_own_kernels:
            raise BackendError("Distributed training needs the cpu or the cuda back end, with its usual providers.")
        made = buckets.make_buckets(step.builder, group.size)
        absent = shards.leave_to_others(step, {name for name, rank in self._owners.items() if rank != group.rank})
        held = super()._new_state(step, {name: array for name, array in state.items() if name not in absent})
        channel = channels.Nccl(group, held.gpu) if isinstance(held, GpuState) else channels.Mpi(group)
        self._keeper, slots = Keeper(made, channel, self.backend), held.layout.state
        sent = {name: rank for name, rank in self._owners.items() if shards.is_sent(name)}
        self._spans = [(held.address + slots[name].offset, state[name].nbytes, rank) for name, rank in sent.items()]
        return held

    def read(self, prefix: str = "") -> dict[str, np.ndarray]:
        """With sharded state, all processes must ask for it together."""
        found = super().read(prefix)
        for name, rank in self._owners.items():
            if name.startswith(prefix) and not shards.is_sent(name):
                found[name] = self.group.of(rank, found.get(name))  # type: ignore[arg-type]
        return {name: found[name] for name in self._names if name in found}

    def restore(self, state: Feeds) -> None:
        super().restore({name: array for name, array in state.items() if name in self.state.names})

    def prepare(self, batch: Any) -> Prepared:
        try:
            feeds, fault = self.inputs.feeds(batch, self.run.labels), None
        except InputError as error:
            feeds, fault = {}, str(error)
        return self._roll_call(feeds, fault)

    def _roll_call(self, feeds: Feeds, fault: str | None) -> Prepared:
        group, rows = self.group, 0 if fault or batches.has_no_rows(feeds) else batches.row_count(feeds)
        with self.lock:
            own = rows, {name: array.shape for name, array in feeds.items()}, fault, self._queue.knows_of_a_fault()
            counts, shapes, faults, known = zip(*group.gather(own), strict=True)
            if any(known):
                self._queue.check_before_step(waits=True)
            for rank, found in enumerate(faults):
                if found is not None:
                    return Prepared({}, fault=_blaming(group, rank, found))
            if not any(counts):
                return Prepared(feeds)
            if not all(counts):  # many models cannot run on no rows, and the others wait for this process's sums
                borrowed = group.of(counts.index(max(counts)), feeds)
                feeds = feeds if rows else self.inputs.feeds(borrowed, None)
            whole = {**feeds, PLACE: np.eye(1, group.size, group.rank)[0], COUNTS: np.array(float(rows > 0))}
            for name in (name for name in self.description.batch if name.startswith(BEFORE)):
                earlier = (each[name.removeprefix(BEFORE)][0] for each in shapes[: group.rank])
                whole[name] = np.array(sum(earlier), np.int64)
            if isinstance(self.state, GpuState):  # so that all capture and replay on the same steps
                self.state.others = tuple(tuple(each.values()) for each in shapes)
            return Prepared(whole, self.state.upload(whole), rows=sum(counts))

    def _check_before_step(self) -> None:
        """The roll call has done that. Looking again could find a fault on some processes only."""

    def _upload_again(self, feeds: Feeds) -> Any:
        return self.state.upload(feeds) if PLACE in feeds else self._roll_call(feeds, None).uploaded

    def _advance(self, uploaded: Any, feeds: Feeds) -> Outcome:
        if (keeper := self._keeper) is None:
            return super()._advance(uploaded, feeds)
        with self.group.waiting():
            keeper.sent = 0
            try:
                with explained(feeds):
                    outcome = self.state.advance(uploaded)
            except InputError as error:
                outcome = self._fail_alike(keeper, str(error))
            if self._spans:
                keeper.channel.broadcast(self._spans)
        return _Watched(outcome, self.group) if keeper.channel.is_on_gpu else outcome

    def _fail_alike(self, keeper: Keeper, message: str) -> Outcome:
        group = self.group
        if keeper.has_reported:
            end_job(f"Process {group.rank} failed in the middle of an update: {message}")
        reports = np.zeros((group.size, REPORT_SIZE))
        reports[group.rank, 0] = _RUN_FAILED
        reports = keeper.play_along(reports)
        first = int(np.flatnonzero(reports[:, 0])[0])
        if first == group.rank:
            group.tell(message)
        return Outcome((0.0, reports[first, :4] + [(first + 1) * CODES, 0, 0, 0]))

    def _explainer(self) -> Explainer:
        return partial(_explain, self.group, super()._explainer())

    def is_over(self, step: Step) -> bool:
        """It must be the same on all processes, however far each GPU has got."""
        return step.outcome is None or step.outcome.is_immediate
