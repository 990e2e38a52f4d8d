"""A size that is known only at run time."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Symbol:
    """A run-time size. Equal symbols are equal sizes; different ones may or may not be."""

    name: str
    scale: int = field(default=1, compare=False)
    factors: tuple[Symbol, ...] = field(default=(), compare=False)
    broadcast_of: frozenset[Symbol] = field(default=frozenset(), compare=False)
    clipped: Symbol | None = field(default=None, compare=False)  # this is that size, or less but at least 1

    def __repr__(self) -> str:
        return "?" if "?" in self.name else self.name

    @property
    def is_derived(self) -> bool:
        """Whether this may be a constant that inference could not work out, rather than an input's size."""
        return "?" in self.name.replace("input?", "")
