"""onnxruntime-genai's model builder, called in this process."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def build(
    source: Path,
    folder: Path,
    precision: str,
    provider: str = "cpu",
    options: Sequence[str] = (),
    mend_config: Callable[[Any], object] = lambda config: None,
) -> Path:
    """`source` is a folder that transformers saved."""
    from onnxruntime_genai.models import builder

    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as cache, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        arguments = None, str(source), str(folder), precision, provider, f"{cache}/builder"
        parsed = builder.parse_extra_options(*arguments, list(options))
        mend_config(parsed["hf_details"]["hf_config"])
        builder.create_model(*arguments, **parsed)
    return folder
