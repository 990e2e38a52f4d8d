"""Arguments that several commands take, and the tables that they print."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ort_ops.errors import InputError
from ort_ops.onnx_io import folders
from ort_ops.onnx_io.base import Base
from ort_ops.onnx_io.folders import Folder
from ort_ops.passes.model.lora import LoRA
from ort_ops.passes.schedule.autocast import PRECISIONS
from ort_ops.runtime.backends import BACKENDS
from ort_ops.trainer import export

SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}
TEXT_LOSSES = ("next_token", "dpo", "contrastive")


def command(commands: Any, name: str, summary: str, run: Callable[..., int | None]) -> argparse.ArgumentParser:
    """A command that reads a model. Options cannot be abbreviated, or a new one could break a script."""
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL.onnx")
    parser.set_defaults(run=run)
    return parser


def add_destination(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", dest="destination", required=True, metavar="OUT.onnx", help="the model to write")
    parser.add_argument("--overwrite", action="store_true", help="let -o replace the input model")


def base_of(model: str) -> tuple[Base, Folder | None]:
    folder = folders.read(Path(model)) if folders.is_folder(model) else None
    return Base.load(Path(model), folder.models if folder else [])[0], folder


def check_destinations(arguments: argparse.Namespace, paths: Sequence[str], data: Sequence[str] = ()) -> None:
    """Fail before the work, not after it. Only the first path may, when asked, replace the model."""
    base, folder = base_of(arguments.model)
    if folder is None and getattr(arguments, "loss", None) in TEXT_LOSSES:
        folder = folders.around(base.source)
    for index, path in enumerate(paths):
        export.check_destination(None if index else folder, path, list(data), "")
        if index or not arguments.overwrite:
            export.check_destination(
                None if index else folder, path, base.paths, "" if index else ", or pass --overwrite"
            )
    if len({Path(path).resolve() for path in paths}) < len(paths):
        raise InputError("Two outputs have the same path. Give each its own.")


def print_section(title: str, rows: Iterable[Sequence[str]]) -> None:
    if listed := list(rows):
        widths = [max(map(len, column)) for column in zip(*listed, strict=True)]
        print(f"\n{title}")
        for row in listed:
            print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def add_execution(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", default="auto", metavar="NAME", help=f"auto (default), {', '.join(BACKENDS)}")
    add("--threads", type=int, metavar="N", help="(default: one for each core)")
    add("--precision", choices=PRECISIONS, default="float32", help="(default: float32)")
    add("--recompute", action="store_true", help="save memory by computing activations twice")


def add_selection(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to train")
    add, either = group.add_argument, argparse.BooleanOptionalAction
    add(
        "--output-name", dest="output", metavar="NAME", help="the value that the loss reads (default: the first output)"
    )
    add("--trainable", **SEVERAL, metavar="PATTERN", help="train only these weights, or the weights of these nodes")
    add("--frozen", **SEVERAL, metavar="PATTERN", help="leave these as they are")
    add(
        "--lora",
        **SEVERAL,
        metavar="PATTERN",
        help="train low-rank adapters on these products and convolutions instead",
    )
    add("--lora-rank", type=int, metavar="N", help="(default: 8)")
    add("--lora-alpha", type=float, metavar="X", help="(default: the rank)")
    add("--lora-dropout", type=float, metavar="X", help="of the adapters' inputs (default: 0)")
    add("--dora", action="store_const", const=True, help="learn the length of each column too")
    add("--adapter", metavar="FOLDER", help="go on from adapters in PEFT's format")
    add("--qat", action="store_true", help="train the integer weights of a QDQ or QLinear model")
    add("--split", action=either, help="train apart the equal weights that the exporter merged")
    add("--tie", action=either, help="train as one the tied weights that the exporter copied")
    add("--batch-norm", choices=("auto", "train", "frozen"), default="auto", help="whether its statistics move")
    add("--dropout", action=either, default=True, help="whether Dropout is live")


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def selection(arguments: argparse.Namespace) -> dict[str, Any]:
    details = given(rank=arguments.lora_rank, alpha=arguments.lora_alpha)
    details |= given(dropout=arguments.lora_dropout, dora=arguments.dora)
    if details and not arguments.lora:
        raise InputError("--lora-rank and --lora-alpha need --lora PATTERN, as do --lora-dropout and --dora.")
    if arguments.adapter and arguments.lora:
        raise InputError("--adapter says which layers have adapters. Leave out --lora.")
    new = arguments.lora and LoRA(arguments.lora, **details)
    names = ("output", "trainable", "frozen", "split", "tie", "batch_norm", "dropout", "qat")
    return {name: getattr(arguments, name) for name in names} | {
        "lora": LoRA.from_peft(arguments.adapter) if arguments.adapter else new
    }
