"""The kinds of data that `fit` takes, each as a source of batches."""

from __future__ import annotations

import os
import warnings
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Real
from typing import Any, Protocol

import numpy as np

from ort_ops import arguments
from ort_ops.data import labels, ragged_batches, uneven
from ort_ops.data.batches import Inputs
from ort_ops.data.data_file import DataFile, read
from ort_ops.data.spool import DiskArray
from ort_ops.errors import InputError
from ort_ops.onnx_io.folders import Folder
from ort_ops.ragged import arrow
from ort_ops.ragged.tensor import RaggedArray

_SHUFFLING, _HOLDING_OUT = 0, 1  # independent random streams of one seed
Batches = Iterator[tuple[Any, np.ndarray | None]]  # each with its rows' numbers, where known
Spread = Callable[[Callable[[Any], Any], Any], Any]  # does work on a list of items, and may share them among processes
_COMPARED_ROWS = 256  # of an array on disk


class Conventions(Protocol):
    """What must be the same for all the data that one model is given."""

    seed: int
    labels: list[str] | None
    columns: list[str] | None
    folder: Folder | None  # with the model's tokenizer

    def note_source(self, path: str | os.PathLike[str]) -> None: ...


@dataclass(frozen=True)
class Batching:
    size: int
    shuffle: bool = False
    drop_last: bool = False
    augment: bool = False
    part: tuple[int, int] = (0, 1)  # which of how many even parts of each batch to give

    def in_order(self) -> Batching:
        return replace(self, shuffle=False, drop_last=False, augment=False)

    def part_of(self, rows: np.ndarray) -> np.ndarray:
        return np.array_split(rows, self.part[1])[self.part[0]] if self.part[1] > 1 else rows


class Openable(ABC):
    """Data that makes its own source."""

    @abstractmethod
    def _open(self, inputs: Inputs, conventions: Conventions, spread: Spread) -> Source: ...


class Source(ABC):
    @abstractmethod
    def check(self, batching: Batching, passes: int) -> None:
        """Raise now what would otherwise come after hours."""

    @abstractmethod
    def count(self, batching: Batching) -> int | None:
        """The number of batches in an epoch, if it is known."""

    @abstractmethod
    def order(self, batching: Batching) -> list[int | None]:
        """What must stay the same for an unfinished epoch to go on."""

    @abstractmethod
    def batches(self, batching: Batching, epoch: int, skip: int = 0) -> Batches: ...

    def checksum(self) -> int:
        """Equal for equal data, as far as that can be told cheaply."""
        return 0


def _permutation(size: int, *key: int) -> np.ndarray:
    # Unlike Generator, RandomState gives the same numbers in every version of NumPy.
    return np.random.RandomState(np.random.MT19937(np.random.SeedSequence(key))).permutation(size)


@dataclass(frozen=True)
class Rows(Source):
    """Arrays with equally many rows, in memory or on disk. For a ragged input, a row is an outermost sequence."""

    arrays: Mapping[str, np.ndarray | DiskArray]
    rows: np.ndarray
    inputs: Inputs
    conventions: Conventions

    def _take(self, rows: np.ndarray) -> dict[str, Any]:
        return ragged_batches.take(self.inputs.entries.values(), self.arrays, rows)

    def check(self, batching: Batching, passes: int) -> None:
        if not len(self.rows):
            raise InputError("The data has no rows.")
        if batching.drop_last and len(self.rows) < batching.size:
            raise InputError(f"The data has {len(self.rows)} rows, so drop_last leaves no batch of {batching.size}.")
        self.inputs.check_all(self.arrays)
        self.inputs.feeds(self._take(self.rows[: batching.size]), self.conventions.labels)
        fixed = not self.inputs.reads_text and any(port.fixed_rows for port in self.inputs.ports.values())
        if fixed and not batching.drop_last and (left := len(self.rows) % batching.size):
            raise InputError(
                f"The model takes only batches of {batching.size}, but {len(self.rows)} rows leave {left} over. "
                "Pass drop_last=True (--drop-last) for training data, and trim other data to whole batches."
            )

    def count(self, batching: Batching) -> int:
        return (len(self.rows) + (0 if batching.drop_last else batching.size - 1)) // batching.size

    def order(self, batching: Batching) -> list[int | None]:
        return [len(self.rows), batching.size, int(batching.shuffle)]

    def batches(self, batching: Batching, epoch: int, skip: int = 0) -> Batches:
        for chosen in self._choices(batching, epoch, skip):
            yield self._take(chosen), chosen

    def checksum(self) -> int:
        sample = self.rows[:: 1 + len(self.rows) // _COMPARED_ROWS]
        is_on_disk = any(isinstance(each, DiskArray) for each in self.arrays.values())
        arrays = (np.asarray(each) for each in (self._take(sample) if is_on_disk else self.arrays).values())
        sums = [
            zlib.crc32(repr(x.tolist()).encode() if x.dtype == object else x.ravel().view(np.uint8).data)
            for x in arrays
        ]
        return zlib.crc32(repr(sums).encode())

    def _choices(self, batching: Batching, epoch: int, skip: int) -> Iterator[np.ndarray]:
        rows = self.rows
        if batching.shuffle:
            rows = rows[_permutation(len(rows), self.conventions.seed, _SHUFFLING, epoch)]
        for index in range(skip, self.count(batching)):
            yield batching.part_of(rows[index * batching.size : (index + 1) * batching.size])

    def split(self, share: float) -> tuple[Rows, Rows]:
        """The rows to train on, and this share of them held out."""
        mixed = self.rows[_permutation(len(self.rows), self.conventions.seed, _HOLDING_OUT)]
        held = max(1, round(len(mixed) * share))
        if held >= len(mixed):
            raise InputError(f"Holding out {share:g} of {len(mixed)} rows leaves none to train on.")
        return replace(self, rows=np.sort(mixed[held:])), replace(self, rows=np.sort(mixed[:held]))


@dataclass(frozen=True)
class Stream(Source):
    """Batches that the caller makes."""

    given: Iterable[Any] | Callable[[int], Iterable[Any]]
    as_rows: Callable[[Any], Rows]  # of one batch
    is_under_way: bool = False  # an iterator that an earlier fit has already drawn from

    def check(self, batching: Batching, passes: int) -> None:
        if isinstance(self.given, Iterator) and passes > 1:
            raise InputError(
                "An iterator can be read only once, but this needs several passes. "
                "Pass a list, or a function from the epoch's number to the batches."
            )

    def count(self, batching: Batching) -> int | None:
        try:
            return len(self.given) if isinstance(self.given, Sized) else None
        except TypeError:  # a PyTorch DataLoader over a stream
            return None

    def order(self, batching: Batching) -> list[int | None]:
        return [self.count(batching)]

    def batches(self, batching: Batching, epoch: int, skip: int = 0) -> Batches:
        made = self.given if isinstance(self.given, Iterable) else self.given(epoch)
        for batch in islice(made, 0 if self.is_under_way else skip, None):
            whole = self.as_rows(batch) if batching.part[1] > 1 else None
            yield batch if whole is None else whole._take(batching.part_of(whole.rows)), None


def _is_column(data: Any) -> bool:
    return hasattr(data, "shape") or isinstance(data, RaggedArray) or arrow.is_array(data)


class Opener:
    """Makes sources that fit the inputs. The first text labels and table columns that it sees become conventions."""

    def __init__(
        self, inputs: Inputs, conventions: Conventions, spread: Spread = lambda work, items: work(items)
    ) -> None:
        self._inputs, self._conventions, self._spread = inputs, conventions, spread
        self._last_iterator: object = None

    def open_pair(self, data: Any, validation: Any) -> tuple[Source, Source | None]:
        training = self.open(data)
        if isinstance(data, Iterator):
            training, self._last_iterator = Stream(data, self._rows, data is self._last_iterator), data
        if not isinstance(validation, Real):
            return training, None if validation is None else self.open(validation)
        share = arguments.number("validation, as a share of the rows,", validation, above_zero=True, below=1)
        if not isinstance(training, Rows):
            raise InputError("Only arrays and files can have a share held out. Pass separate validation data.")
        return training.split(share)

    def open(self, data: Any) -> Source:
        if isinstance(data, Openable):
            return data._open(self._inputs, self._conventions, self._spread)
        if isinstance(data, str | os.PathLike):
            data = DataFile(data)
        if isinstance(data, DataFile):
            arrays, columns = read(data, self._inputs, self._conventions.columns, self._classes())
            self._conventions.note_source(data.path)
            rows = self._rows(arrays, is_file=True)
            self._conventions.columns = self._conventions.columns or columns
            return rows
        if self._inputs.is_table(data):
            return self._rows(data)
        if _is_column(data):
            data = (data,)
        is_listed = isinstance(data, tuple | list) and len(data) > 0
        if isinstance(data, Mapping) or (is_listed and all(map(_is_column, data))):
            return self._rows(data)
        if isinstance(data, tuple) and is_listed and not isinstance(data[0], Mapping | tuple):
            return self._rows(data)
        if isinstance(data, Iterable) or callable(data):
            return Stream(data, self._rows)
        raise InputError(f"The data is a {type(data).__name__}, but must be arrays, a file or an iterable of batches.")

    def _classes(self) -> labels.Classes | None:
        target, names = self._inputs.labelled, self._conventions.labels
        return None if target is None or names is None else labels.Classes(names, target.ignore_index)

    def _rows(self, given: Any, is_file: bool = False) -> Rows:
        arrays, ports = self._inputs.arrays(given), self._inputs.entries.items()
        lengths = {name: ragged_batches.count(port, arrays) for name, port in ports if arrays[name].shape}
        if len(set(lengths.values())) != 1:
            found = ", ".join(f"{name!r} has {length}" for name, length in lengths.items()) or "all are scalars"
            raise InputError(f"The arrays need the same number of rows, but {found}. Or pass a list of batches.")
        target, classes = self._inputs.labelled, self._classes()
        if target is not None and classes is not None and classes.could_mean_names(column := arrays[target.name]):
            if is_file:  # as in a CSV, whatever type the writer chose for the column
                arrays[target.name] = column[np.arange(column.shape[0])].astype(str)
            else:
                warnings.warn(
                    f"{target.name!r} holds numbers that are also labels, and is read as class numbers, from 0. "
                    "If it holds labels, convert it to text.",
                    stacklevel=2,
                )
        column = np.zeros(0) if target is None else arrays[target.name]
        column = np.concatenate(list(column))[None] if uneven.holds_rows(column) else column
        if target is not None and labels.holds_text(column) and column.shape[0]:
            self._conventions.labels = self._conventions.labels or labels.learn(column, target)
            labels.encode(column, self._conventions.labels, target)  # to find an unknown label now
        return Rows(arrays, np.arange(next(iter(lengths.values()))), self._inputs, self._conventions)
