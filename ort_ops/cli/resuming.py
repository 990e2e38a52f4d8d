"""Keeps `train --resume` from passing over a model or an option that is not the checkpoint's."""

import argparse
import warnings
from pathlib import Path
from typing import Any

from ort_ops.cli import shared
from ort_ops.errors import InputError
from ort_ops.onnx_io import writing

# What the step is built from, and so cannot change. Any other option may.
_FIXED = """loss seed precision recompute labels output trainable frozen lora lora_rank lora_alpha split tie batch_norm
    dropout head pooling mask class_weights pos_weight label_smoothing ignore_index axis sigma sample_weight optimizer
    momentum weight_decay no_decay clip_norm accumulate warmup schedule qat carry window replace_head temperature gamma
    blank rate moving_average lora_dropout dora adapter beta""".split()


def _digests(model: str) -> list[str]:
    return shared.base_of(model)[0].digests


def record(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"model": _digests(arguments.model), **{name: getattr(arguments, name) for name in _FIXED}}


def compare(arguments: argparse.Namespace, recorded: dict[str, Any] | None, folder: Path) -> None:
    """An option that is left out takes the checkpoint's value. One that is given must agree with it."""
    if recorded is None:
        warnings.warn(
            f"'{folder}' does not say which command made it. Its own model, loss and optimiser are used, "
            "whatever this command names.",
            stacklevel=1,
        )
        return
    remedy = "Repeat the first command to go on, or choose another --checkpoint to start afresh."
    may_be_trained = arguments.overwrite and writing.overwritten(arguments.destination, [arguments.model])
    if not may_be_trained and _digests(arguments.model) != recorded.get("model"):
        raise InputError(f"'{folder}' is a run on another model than '{arguments.model}'. {remedy}")
    for name in _FIXED:
        given, then = getattr(arguments, name), recorded.get(name, arguments.default_of(name))
        option = "--output-name" if name == "output" else f"--{name.replace('_', '-')}"
        found = f"'{folder}' is a run with {option} {'left out' if then is None else repr(then)}"
        if given != then and given != arguments.default_of(name):
            raise InputError(f"{found}, not {given!r}. {remedy}")
        if given != then and given is not None:
            warnings.warn(f"{found}, which goes on so.", stacklevel=1)
