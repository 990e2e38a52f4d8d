"""The errors that ort-ops raises."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """Base class of every error that ort-ops raises."""


class ModelError(Error, ValueError):
    """A model, or an argument that names part of one, cannot be used."""


class InputError(Error, ValueError):
    """An input has the wrong shape, type or values."""


class GradientError(Error):
    """A gradient cannot be built."""


class BackendError(Error, RuntimeError):
    """A back end does not work here, or ONNX Runtime refused a model."""


def some(names: Iterable[str], limit: int = 4) -> str:
    """The first few names, quoted, and how many more there are."""
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")


def nearest(name: str, candidates: Iterable[str]) -> str:
    """A sentence that offers the candidates most like a name that was not found."""
    by_folded = {candidate.lower(): candidate for candidate in candidates}
    if close := difflib.get_close_matches(str(name).lower(), by_folded, n=3, cutoff=0.5):
        return f"Did you mean {' or '.join(repr(by_folded[match]) for match in close)}?"
    names = [repr(candidate) for candidate in by_folded.values()]
    if not names:
        return "There are none."
    return f"Choose from {', '.join(names[:10])}{', ...' if len(names) > 10 else '.'}"
