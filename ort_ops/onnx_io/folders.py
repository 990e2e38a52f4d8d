"""A model's folder, as onnxruntime-genai and Optimum write it: ONNX files beside a tokenizer and configs."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir

from ort_ops.errors import InputError, ModelError, some
from ort_ops.onnx_io import files, writing

GENAI_CONFIG, ENCODER = "genai_config.json", "encoder_model.onnx"
_DECODERS = ("decoder_model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx")
_SUBFOLDERS = ("", "onnx/")
# What a runtime reads beside the model. Anything else in the folder is the user's own, such as data.
SIDE_FILE = re.compile(
    r"(1_Pooling/)?(\w*config(_\w+)?\.json|tokenizer\.\w+|special_tokens_map\.json|added_tokens\.json|vocab\.\w+"
    r"|merges\.txt|chat_template\.\w+|\w[\w.]*\.(model|tiktoken|spm)|modules\.json|normalizer\.json|LICENSE(\.\w+)?)"
)


@dataclass(frozen=True)
class Folder:
    models: list[str]  # the first is the one that trains
    side_files: dict[str, bytes]
    was_given: bool = False  # or is only where the model's file lies

    def config(self, name: str) -> dict[str, Any]:
        """A JSON file's contents; nothing if there is no such file."""
        try:
            found = json.loads(self.side_files.get(name, b"{}"))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"The model's {name} is damaged: {error}. Download or export it again.") from None
        if not isinstance(found, dict):
            raise ModelError(f"The model's {name} holds no JSON object. Download or export it again.")
        return found

    def setting(self, *keys: str) -> Any:
        """The first of these keys that a config has."""
        genai = self.config(GENAI_CONFIG).get("model")
        configs = [
            genai if isinstance(genai, dict) else {},
            *map(self.config, ("generation_config.json", "config.json")),
        ]
        return next((each[key] for key in keys for each in configs if each.get(key) is not None), None)


def is_folder(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def side_files(root: Path) -> dict[str, bytes]:
    try:
        paths = {path.relative_to(root).as_posix(): path for path in (*root.iterdir(), *root.glob("1_Pooling/*"))}
        return {name: path.read_bytes() for name, path in paths.items() if SIDE_FILE.fullmatch(name) and path.is_file()}
    except OSError as error:
        raise ModelError(f"Cannot read '{error.filename}': {error.strerror}. Check the folder.") from None


def read(root: Path) -> Folder:
    beside = side_files(root)
    return Folder(_models(root, Folder([], beside).setting("decoder")), beside, True)


def around(file: Path) -> Folder:
    """For a model that was given as a file. A model hub keeps those in a subfolder."""
    parent = file.absolute().parent
    is_nested = parent.name == "onnx" and not (parent / "tokenizer.json").exists()
    return Folder([f"onnx/{file.name}" if is_nested else file.name], side_files(parent.parent if is_nested else parent))


def is_inside(name: object) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


def _models(root: Path, decoder: Any) -> list[str]:
    if isinstance(decoder, dict) and "filename" in decoder:
        if not is_inside(decoder["filename"]):
            raise ModelError(f"'{root / GENAI_CONFIG}' names a model outside its folder. Move that file into it.")
        return [decoder["filename"]]
    for inner in _SUBFOLDERS:
        present = {path.name for path in (root / inner).glob("*.onnx") if not path.name.startswith("._")}
        if "model.onnx" in present:
            return [f"{inner}model.onnx"]
        if not present.isdisjoint(_DECODERS[:2]):
            return [inner + name for name in (*_DECODERS, ENCODER) if name in present]
        if len(present) == 1:
            return [inner + present.pop()]
        if present:
            raise ModelError(f"'{root / inner}' holds several models, {some(sorted(present))}. Name one's file.")
    raise ModelError(
        f"The folder '{root}' holds no .onnx file. Make one with onnxruntime-genai's model builder, or with Optimum."
    )


def check_destination(path: files.Destination, folder: Folder, inputs: Iterable[str], remedy: str = "") -> None:
    target, inputs = Path(path), list(inputs)
    if target.exists() and not target.is_dir():
        raise InputError(f"Cannot write the folder '{path}': a file has that name. Choose another.")
    if not target.exists():
        return writing.check_destination(target, ())
    for name in (*folder.models, *folder.side_files):
        if (target / name).parent.is_dir():
            writing.check_destination(target / name, inputs, remedy)


def write(path: files.Destination, models: Mapping[str, onnx_ir.Model], beside: Mapping[str, bytes]) -> None:
    """No file is replaced until all are written."""
    target = Path(path)
    with writing.reporting(target):
        target.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target, prefix=".staging-") as scratch:
            for name in (*models, *beside):
                (staged := Path(scratch, name)).parent.mkdir(parents=True, exist_ok=True)
                files.save(models[name], staged) if name in models else staged.write_bytes(beside[name])
            for staged in sorted((each for each in Path(scratch).rglob("*") if each.is_file()), reverse=True):
                (final := target / staged.relative_to(scratch)).parent.mkdir(parents=True, exist_ok=True)
                staged.replace(final)
