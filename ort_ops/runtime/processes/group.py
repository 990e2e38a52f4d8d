"""The processes of a run, and what their hosts tell each other. All of them must make the same calls in one order."""

from __future__ import annotations

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn, TypeVar

from ort_ops.errors import BackendError, Error, InputError

T = TypeVar("T")
_USUAL_TIMEOUT, _TIME_TO_FAIL_ALIKE = 600.0, 5.0  # seconds
_LAUNCHERS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE")


class Group:
    """One process by itself."""

    rank, size, local_rank, local_size = 0, 1, 0, 1
    comm: Any = None

    def gather(self, own: T) -> list[T]:
        """What each process gave."""
        return [own]

    def of(self, rank: int, own: T) -> T:
        """What that process gave."""
        return own

    def tell(self, message: str) -> None:
        """Send it to every process, this one too, without waiting for any."""
        self._told = [self.comm.isend(message, rank) for rank in range(self.size)]

    def hear(self, rank: int) -> str:
        with self.waiting():
            return self.comm.recv(source=rank)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around anything that cannot end unless the others take part."""
        yield

    def each(self, work: Callable[[], T]) -> list[T]:
        """Each process's result. If any has an error, all raise the first."""
        if self.size == 1:
            return [work()]
        try:
            own: T | Error = work()
        except Error as error:
            own = error
        results = self.gather(own)
        for result in results:
            if isinstance(result, Error):
                raise result
        return results  # type: ignore[return-value]

    def on_first(self, work: Callable[[], object]) -> None:
        self.each(lambda: None if self.rank else work())

    def spread(self, work: Callable[[Sequence[Any]], Sequence[T]], items: Sequence[Any]) -> list[T]:
        """A result for each item, where each process does a part."""
        parts = self.each(lambda: work(items[self.rank :: self.size]))
        return [parts[index % self.size][index // self.size] for index in range(len(items))]

    def require_alike(self, **facts: object) -> None:
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            if differing := [name.replace("_", " ") for name in first if theirs.get(name) != first[name]]:
                raise InputError(
                    f"Processes 0 and {rank} differ in their {' and '.join(differing)}. Give all of them the same."
                )

    def have_all_failed(self) -> bool:
        """For a process that is about to end with an error."""
        return True


ALONE = Group()


class MpiGroup(Group):
    def __init__(self, mpi: Any, timeout: float) -> None:
        self.comm, self._failing = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        local = self.comm.Split_type(mpi.COMM_TYPE_SHARED)
        self.rank, self.size, self.local_rank, self.local_size = self.comm.rank, self.comm.size, local.rank, local.size
        self._timeout, self._waiting_since = timeout, list[float]()
        if self.size > 1:
            threading.Thread(target=self._watch, name="ort-ops-watchdog", daemon=True).start()
            self._end_job_on_uncaught_errors()

    def gather(self, own: T) -> list[T]:
        with self.waiting():
            return self.comm.allgather(own)

    def of(self, rank: int, own: T) -> T:
        with self.waiting():
            return self.comm.bcast(own if rank == self.rank else None, rank)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._waiting_since.append(time.monotonic())
        try:
            yield
        finally:
            self._waiting_since.pop()

    def have_all_failed(self) -> bool:
        arrival, deadline = self._failing.Ibarrier(), time.monotonic() + _TIME_TO_FAIL_ALIKE
        while not (arrived := arrival.Test()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return arrived

    def _watch(self) -> None:
        while not any(time.monotonic() - since > self._timeout for since in self._waiting_since[-1:]):
            time.sleep(min(self._timeout / 10, 1))
        end_job(
            f"Process {self.rank} has waited {self._timeout:g} s for the others, so one of them hangs, or makes other "
            "calls. Resume from the last checkpoint. ORT_OPS_TIMEOUT sets how many seconds to wait."
        )

    def _end_job_on_uncaught_errors(self) -> None:
        usual = sys.excepthook

        def hook(*error: Any) -> None:
            is_shared = self.have_all_failed()
            if not (is_shared and self.rank):
                usual(*error)
            if not is_shared:
                end_job(f"Process {self.rank} has failed, which ends the job.")

        sys.excepthook = hook


def end_job(reason: str) -> NoReturn:
    """A launcher ends all processes once one has left without MPI's farewell."""
    print(f"error: {reason}", file=sys.stderr, flush=True)
    os._exit(1)


def _launched() -> int:
    sizes = (os.environ.get(name, "") for name in _LAUNCHERS)
    return next((int(size) for size in sizes if size.isdigit()), 1)


def warn_of_copies() -> None:
    if (copies := _launched()) > 1:
        warnings.warn(
            f"This is one of {copies} copies of the program. Each trains by itself, and they overwrite each other's "
            "files unless their paths differ. To train one model together, pass distributed=True (--distributed).",
            stacklevel=4,
        )


@cache
def world() -> Group:
    try:
        timeout = float(os.environ.get("ORT_OPS_TIMEOUT", _USUAL_TIMEOUT))
    except ValueError:
        timeout = 0
    if not timeout > 0:
        raise InputError(f"ORT_OPS_TIMEOUT is {os.environ['ORT_OPS_TIMEOUT']!r}, but must be a number of seconds.")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise BackendError(
            f"Distributed training needs MPI: {cause}. Run: pip install 'ort-ops[distributed]'"
        ) from None
    if MPI.COMM_WORLD.size == 1 and _launched() > 1:
        raise BackendError(
            f"{_launched()} copies of the program were started, but MPI sees only one. Start them with the mpiexec of "
            "the MPI that mpi4py uses, or with `srun --mpi=pmi2`."
        )
    return MpiGroup(MPI, timeout)
