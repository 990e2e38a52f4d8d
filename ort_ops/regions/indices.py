"""Positions in tensors, as sums of loop variables times sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from ort_ops.ir import sizes
from ort_ops.ir.sizes import Exact, is_never_negative, ratio, typical


@dataclass(eq=False)
class Loop:
    """Counts from 0 up to its extent."""

    extent: Exact
    is_reduced: bool = False


@dataclass(frozen=True)
class Quotient:
    """Rounded down. It stands where a reshape does not just cut or join loops."""

    dividend: Index
    divisor: Exact


@dataclass(frozen=True)
class Lookup:
    """A position among `size`, read from a tensor. A negative one counts from the end, and a bad one gives -1."""

    load: Any  # a term
    size: Exact


Variable = Loop | Quotient | Lookup


class Index:
    __slots__ = ("_key", "constant", "steps")

    def __init__(self, steps: dict[Variable, Exact] | None = None, constant: Exact = 0) -> None:
        self.steps, self.constant = steps or {}, constant
        self._key = frozenset(self.steps.items()), constant

    @staticmethod
    def of(variable: Variable) -> Index:
        return ZERO if isinstance(variable, Loop) and variable.extent == 1 else Index({variable: 1})

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self._key == other._key

    def __add__(self, other: Index | Exact) -> Index:
        return (
            weighted([(self, 1), (other, 1)]) if isinstance(other, Index) else Index(self.steps, self.constant + other)
        )

    def __sub__(self, other: Index | Exact) -> Index:
        return self + other * -1

    def __mul__(self, factor: Exact) -> Index:
        return self if factor == 1 else weighted([(self, factor)])

    def __floordiv__(self, divisor: Exact) -> Index:
        if divisor == 1:
            return self
        shares = {variable: _whole_share(step, divisor) for variable, step in self.steps.items()}
        whole = self.constant // divisor if isinstance(self.constant, int) and isinstance(divisor, int) else None
        exact = Index(
            {variable: share for variable, share in shares.items() if share is not None and share != 0},
            ratio(self.constant, divisor) or 0 if whole is None else whole,
        )
        return exact + _quotient(self - exact * divisor, divisor)

    def step(self, variable: Variable) -> Exact:
        return self.steps.get(variable, 0)

    def bound(self, is_upper: bool) -> Exact | None:
        total = self.constant
        for variable, step in self.steps.items():
            if not isinstance(variable, Loop) or not (is_never_negative(step) or is_never_negative(-step)):
                return None
            if (typical(step) > 0) == is_upper:
                total += step * (variable.extent - 1)
        return total

    def is_never_negative(self) -> bool:
        return (least := self.bound(is_upper=False)) is not None and is_never_negative(least)

    def is_below(self, limit: Exact) -> bool:
        return (most := self.bound(is_upper=True)) is not None and is_never_negative(limit - 1 - most)

    def variables(self) -> Iterator[Variable]:
        """Those that it reads, each after those that that one reads."""
        for variable in self.steps:
            if isinstance(variable, Quotient):
                yield from variable.dividend.variables()
            elif isinstance(variable, Lookup):
                for index in variable.load.indices():
                    yield from index.variables()
            yield variable


ZERO = Index()


def weighted(parts: Iterable[tuple[Index, Exact]], constant: Exact = 0) -> Index:
    steps: dict[Variable, Exact] = {}
    for index, factor in parts:
        constant += index.constant * factor
        for variable, step in index.steps.items():
            steps[variable] = steps.get(variable, 0) + step * factor
    return Index({variable: step for variable, step in steps.items() if step != 0}, constant)


def _whole_share(step: Exact, divisor: Exact) -> Exact | None:
    """Taking it out keeps a dividend small, through any number of reshapes."""
    if isinstance(step, int) and isinstance(divisor, int):
        return abs(step) // divisor * (-1 if step < 0 else 1)
    return ratio(step, divisor)


def _quotient(rest: Index, divisor: Exact) -> Index:
    if rest.is_never_negative() and rest.is_below(divisor):
        return ZERO
    # Variables that only count within a common factor do not change the result.
    for factor in sorted(rest.steps.values(), key=typical, reverse=True):
        if factor != 1 and typical(factor) > 0 and (times := ratio(divisor, factor)) is not None:
            shares = {variable: ratio(step, factor) for variable, step in rest.steps.items()}
            coarse = Index(
                {v: share for v, share in shares.items() if share is not None}, ratio(rest.constant, factor) or 0
            )
            fine = rest - coarse * factor
            if fine.is_never_negative() and fine.is_below(factor):
                return coarse // times
    return Index.of(Quotient(rest, divisor)) if rest.steps else Index(constant=rest.constant // divisor)


def flat(position: Sequence[Index], shape: Sequence[Exact]) -> Index:
    """The place in row-major order."""
    return weighted((index, prod(shape[axis + 1 :])) for axis, index in enumerate(position))


def counted(loops: Sequence[Loop]) -> Index:
    """How many turns these nested loops have made."""
    return flat([*map(Index.of, loops)], [loop.extent for loop in loops])


def unflattened(place: Index, shape: Sequence[Exact]) -> list[Index]:
    position, above = [], ZERO
    for axis, size in enumerate(shape):
        quotient = above if size == 1 else place // prod(shape[axis + 1 :])
        position.append(quotient - above * size)
        above = quotient
    return position


def reshaped(position: Sequence[Index], shape: Sequence[Exact], other: Sequence[Exact]) -> list[Index]:
    """The same element's position in the other shape. Runs of axes with equal products are matched one by one."""
    ends = {prod(other[:end]): end for end in range(len(other) + 1)}
    result: list[Index] = []
    begin = 0
    for end in range(1, len(shape) + 1):
        stop = len(other) if end == len(shape) else ends.get(prod(shape[:end]))
        if stop is not None:
            result += unflattened(flat(position[begin:end], shape[begin:end]), other[len(result) : stop])
            begin = end
    return result + [ZERO] * (len(other) - len(result))


def extent_of(loops: Iterable[Loop]) -> Exact:
    return prod(loop.extent for loop in loops)


def least(a: Exact, b: Exact) -> Exact:
    """Decided for each batch, and so without a guard."""
    return sizes.computed(min, a, b)
