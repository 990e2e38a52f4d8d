"""Reads JSON Lines as people save it: also with blank lines, indented, or as one list."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ort_ops.data.records import encoding_of
from ort_ops.errors import InputError

_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")


def records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each value, after the words that name its place. Errors go on from the file's name."""
    text = path.read_text(encoding_of(path), errors="surrogateescape")
    decoder, line, end = json.JSONDecoder(), 1, 0
    counted = 0
    while (start := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = (
                "it is nested too deeply" if isinstance(error, RecursionError) else str(error).rpartition(" (char")[0]
            )
            raise InputError(
                f"is not JSON from line {line} on ({cause or error}). Each line needs one object."
            ) from None
        if isinstance(value, list):
            yield from ((f"entry {number} of the list on line {line}", each) for number, each in enumerate(value, 1))
        else:
            yield f"line {line}", value
