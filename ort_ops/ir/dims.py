"""Dimensions that are known only at run time, and what can still be proved about them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from math import prod

from ort_ops.ir import sizes
from ort_ops.ir.sizes import Size
from ort_ops.ir.symbol import Symbol

_LARGEST_FORMULA = 6  # longer formulas would make inference quadratic in the depth of a model
_serial_numbers = itertools.count()


Dim = int | Symbol
Shape = tuple[Dim, ...]


def fresh(origin: str = "") -> Symbol:
    return Symbol(f"{origin}?{next(_serial_numbers)}")


def unknown(rank: int) -> Shape:
    return tuple(fresh() for _ in range(rank))


def at_most(size: Symbol, limit: int) -> Symbol:
    """The lesser of the two, as a slice of a table of positions has it. `limit` is at least 1."""
    return Symbol(f"min?({size.name},{limit})", clipped=size)


def of_input(size: object) -> Dim:
    """The dimension that a model's input states. Placeholders such as "?" promise no equality."""
    if isinstance(size, int):
        return size if size >= 0 else fresh("input")
    if isinstance(size, str) and "?" not in size and any(map(str.isalpha, size)) and size.lower() != "none":
        return Symbol(size)
    return fresh("input")


def _factorise(dims: Iterable[Dim]) -> tuple[int, list[Symbol]]:
    scale = 1
    factors: list[Symbol] = []
    for dim in dims:
        if isinstance(dim, Symbol):
            scale *= dim.scale
            factors.extend(dim.factors or [dim])
        else:
            scale *= dim
    return scale, factors


def product(dims: Iterable[Dim]) -> Dim:
    if sizes.are_exact(dims := list(dims)):
        return prod(dims)  # type: ignore[arg-type]
    scale, factors = _factorise(dims)
    if not factors or scale == 0:
        return scale
    if scale == 1 and len(factors) == 1:
        return factors[0]
    if len(factors) > _LARGEST_FORMULA:
        return fresh()
    factors.sort(key=lambda factor: factor.name)
    return Symbol(f"{scale}*" + "*".join(f"({factor.name})" for factor in factors), scale, tuple(factors))


def quotient(above: Iterable[Dim], below: Iterable[Dim]) -> Dim | None:
    """The ratio of two products, where it is provably whole."""
    whole, part = product(above := list(above)), product(below := list(below))
    if sizes.is_exact(whole) and sizes.is_exact(part) and Size in (type(whole), type(part)):
        return whole // part if sizes.hint(part) > 0 and sizes.same(whole % part, 0) else None
    scale, factors = _factorise(above)
    divisor, cancelled = _factorise(below)
    if divisor <= 0 or scale % divisor:
        return None
    for factor in cancelled:
        if factor not in factors:
            return None
        factors.remove(factor)
    return product([scale // divisor, *factors])


def differ(a: Dim, b: Dim) -> bool:
    """Whether two dimensions are provably different."""
    return a != b and sizes.is_exact(a) and sizes.is_exact(b) and not sizes.same(a, b)


def shapes_differ(a: Shape | None, b: Shape | None) -> bool:
    """Whether two shapes are provably different."""
    return a is not None and b is not None and (len(a) != len(b) or any(map(differ, a, b)))


def _broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if differ(a, b):
        raise ValueError(f"dimensions {a} and {b} do not broadcast")
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    if sizes.is_exact(a) or sizes.is_exact(b):  # and so at least 2
        return a if sizes.is_exact(a) else b
    if a.clipped == b or b.clipped == a:
        return b if a.clipped == b else a
    # Remembering the operands lets a residual stream keep one symbol from layer to layer.
    members = (a.broadcast_of or frozenset([a])) | (b.broadcast_of or frozenset([b]))
    if len(members) > _LARGEST_FORMULA:
        return fresh()
    return Symbol(f"max({','.join(sorted(member.name for member in members))})", broadcast_of=members)


def broadcast(*shapes: Shape | None) -> Shape | None:
    """NumPy's broadcasting; raises ValueError where it provably fails."""
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if shape != result:
            pairs = itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1)
            result = tuple(itertools.starmap(_broadcast_dim, pairs))[::-1]
    return result


def either(a: Shape | None, b: Shape | None) -> Shape | None:
    """What holds for a tensor that has one of two shapes."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(first if first == second else fresh() for first, second in zip(a, b, strict=True))


def show(shape: Sequence[Dim] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"
