"""Saves and loads a run. docs/formats.md describes the files.

Every save writes files under new names, then replaces `checkpoint.json`, which names them. That one
rename is the moment when the new checkpoint takes the old one's place.
"""

import json
import re
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import safetensors.numpy
from google.protobuf.message import DecodeError

from ort_ops.errors import Error, InputError
from ort_ops.onnx_io import base, files, folders, writing
from ort_ops.onnx_io.base import digest
from ort_ops.onnx_io.folders import Folder
from ort_ops.passes.model.lora import Adapter
from ort_ops.step import layout
from ort_ops.step.graph import StepGraph
from ort_ops.trainer.history import History
from ort_ops.trainer.run import Progress, Run, new_identity

FORMAT, FORMAT_VERSION, _VERSION_WITH_BASE = "ort-ops checkpoint", 1, 2
MANIFEST = "checkpoint.json"
_BEST, _STEPS, _LOSSES = "best/", "history/steps", "history/losses"
_GRAPH_FILES = ("model.onnx", "step.onnx", "evaluation.onnx")
_SIDE_FILES = "folder.zip"
_GRAPHS, _STATE = r"graphs-[0-9a-f]{12}", r"state-[0-9a-f]{12}\.safetensors"
_STORED = rf"{_STATE}|{_GRAPHS}/\w[\w.]*"
_OURS = re.compile(rf"{_GRAPHS}|{_STATE}|\.staging-[0-9a-f]{{12}}|\.{re.escape(MANIFEST)}\.[0-9a-f]{{32}}")


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"'{folder}' is not a checkpoint: cannot read '{path}': {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"'{path}' is damaged, or is not an ort-ops checkpoint: {error}.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"'{path}' is not an ort-ops checkpoint. Choose another folder.")
    if (version := manifest.get("format_version")) not in (FORMAT_VERSION, _VERSION_WITH_BASE):
        raise InputError(
            f"'{folder}' has format {version!r}, but this ort-ops reads 1 and {_VERSION_WITH_BASE}. Upgrade ort-ops."
        )
    return manifest


def _prepare_folder(folder: Path) -> dict[str, Any]:
    """Make the folder, unless saving there would replace something that is not ours. Returns the manifest there."""
    manifest = _manifest(folder) if (folder / MANIFEST).exists() else {}
    with writing.reporting(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return manifest


def claim_folder(folder: Path, run: Run) -> None:
    """Ready a folder that will be saved to without asking again."""
    if (manifest := _prepare_folder(folder)) and manifest.get("graphs") not in (
        f"graphs-{run.identity}",
        f"graphs-{run.former_identity}",
    ):
        raise InputError(
            f"'{folder}' holds the checkpoint of another run. Go on from it with Trainer.load, or choose another "
            "folder, or remove it to start afresh."
        )


def _reference(folder: Path, run: Run, copy_base: bool | None) -> dict[str, Any] | None:
    is_there = run.base is not None and run.base.is_unchanged
    if copy_base is False and not is_there:
        raise InputError("The model did not come from files that are still as they were. Save it with copy_base=True.")
    wanted = bool(run.adapters and run.adaptation.language) if copy_base is None else not copy_base
    return run.base.reference(run.model, folder.absolute()) if run.base and is_there and wanted else None


def save(folder: Path, run: Run, state: Mapping[str, np.ndarray], copy_base: bool | None = None) -> None:
    reference, earlier = _reference(folder, run, copy_base), _prepare_folder(folder)
    if earlier.get("graphs") == f"graphs-{run.identity}" and (earlier.get("base") is None) != (reference is None):
        run.former_identity, run.identity = run.identity, new_identity()  # the graphs of one identity never change
    known, token = earlier.get("sha256", {}), uuid.uuid4().hex[:12]
    graphs, state_file, staging = f"graphs-{run.identity}", f"state-{token}.safetensors", folder / f".staging-{token}"
    tensors = {**state, **{_BEST + name: array for name, array in run.best.items()}}
    tensors[_STEPS] = np.array(run.history.steps, np.int64)
    tensors[_LOSSES] = np.array(run.history.step_losses, np.float32)
    with writing.reporting(folder):
        staging.mkdir()
        try:
            if not all((folder / graphs / name).exists() for name in _GRAPH_FILES):  # they never change in a run
                _write_graphs(staging / graphs, run, reference)
                shutil.rmtree(folder / graphs, ignore_errors=True)
                (staging / graphs).rename(folder / graphs)
                known = {}
            _write_tensors(staging / state_file, tensors)
            (staging / state_file).rename(folder / state_file)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        writing.sync(folder)
        stored = [state_file, *(f"{graphs}/{path.name}" for path in sorted((folder / graphs).glob("*.onnx*")))]
        stored += [f"{graphs}/{_SIDE_FILES}"] * (run.folder is not None)
        manifest = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION if reference is None else _VERSION_WITH_BASE,
            "graphs": graphs,
            "state": state_file,
            "sha256": {name: known.get(name) or digest(folder / name) for name in stored},
            "seed": run.seed,
            "sources": run.sources,
            "adapters": [asdict(adapter) for adapter in run.adapters],
            "base": reference,
            "folder": run.folder and {"models": run.folder.models, "was_given": run.folder.was_given},
            "labels": run.labels,
            "columns": run.columns,
            "command": run.command,
            "progress": asdict(run.progress),
            # JSON has no NaN or infinity.
            "history": [{k: v if np.isfinite(v) else str(v) for k, v in row.items()} for row in run.history],
        }
        writing.write_text(folder / MANIFEST, json.dumps(manifest, indent=1) + "\n")
        for path in folder.iterdir():
            if _OURS.fullmatch(path.name) and path.name not in (graphs, state_file):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _write_graphs(folder: Path, run: Run, reference: dict[str, Any] | None) -> None:
    folder.mkdir()
    files.save(run.model if reference is None else base.without_tensors(run.model, reference), folder / _GRAPH_FILES[0])
    if run.folder is not None:
        with zipfile.ZipFile(folder / _SIDE_FILES, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in run.folder.side_files.items():
                archive.writestr(name, content)
    for name, graph in zip(_GRAPH_FILES[1:], (run.step, run.evaluation()), strict=True):
        (folder / name).write_bytes(graph.to_bytes())
    for path in (*folder.iterdir(), folder):
        writing.sync(path)


def _write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    try:
        safetensors.numpy.save_file(tensors, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
    writing.sync(path)


def load(folder: Path, base_path: Path | None = None) -> tuple[Run, dict[str, np.ndarray]]:
    folder = folder.parent if folder.name == MANIFEST else folder
    manifest = _manifest(folder)
    try:
        return _read(folder, manifest, base_path)
    except base.BaseError:
        raise
    except (
        zipfile.BadZipFile,
        Error,
        OSError,
        KeyError,
        TypeError,
        ValueError,
        DecodeError,
        safetensors.SafetensorError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"The checkpoint '{folder}' cannot be read: {cause}. Copy the whole folder again.") from None


def _check_types(manifest: dict[str, Any]) -> None:
    """So that an edited manifest fails here, and not in the middle of training."""
    for owner, values in (
        (Run, {name: manifest[name] for name in ("seed", "sources", "labels", "columns")}),
        (Run, {"command": manifest.get("command")}),
        (Progress, manifest["progress"]),
        *((Adapter, each) for each in manifest["adapters"]),
    ):
        for name, hint in get_type_hints(owner).items():
            kinds = [get_origin(each) or each for each in (get_args(hint) if isinstance(hint, UnionType) else [hint])]
            if name in values and not isinstance(values[name], (*kinds, *[int] * (float in kinds))):
                raise ValueError(f"{name!r} in {MANIFEST} cannot be {values[name]!r}")


def _folder(path: Path, described: dict[str, Any] | None) -> Folder | None:
    if described is None:
        return None
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if not all(map(folders.is_inside, described["models"])) or not all(map(folders.SIDE_FILE.fullmatch, names)):
            raise ValueError("it names files outside the model's folder")
        return Folder(described["models"], {name: archive.read(name) for name in names}, described["was_given"])


def _read(folder: Path, manifest: dict[str, Any], base_path: Path | None) -> tuple[Run, dict[str, np.ndarray]]:
    digests = dict(manifest.get("sha256", {}))
    names = [(_GRAPHS, manifest["graphs"]), (_STATE, manifest["state"]), *((_STORED, name) for name in digests)]
    if not all(re.fullmatch(*pair) for pair in names):
        raise ValueError(f"{MANIFEST} names files that are not a checkpoint's")
    for name, expected in digests.items():
        if digest(folder / name) != expected:
            raise ValueError(f"'{name}' is damaged: its checksum is not the one that was saved")
    _check_types(manifest)
    model_path, *paths = (folder / manifest["graphs"] / name for name in _GRAPH_FILES)
    model, reference = files.load(model_path), manifest.get("base")
    origin = None if reference is None else base.restore_tensors(model, reference, folder.absolute(), base_path)
    step, evaluation = (StepGraph.read(path.read_bytes(), model) for path in paths)
    tensors = safetensors.numpy.load_file(folder / manifest["state"])
    state = {}
    for name, value in step.builder.inputs.items():
        if layout.is_state(name):
            state[name] = array = tensors[name]
            if value.dtype is None or array.dtype != value.dtype.numpy() or value.shape != array.shape:
                raise ValueError(f"{name!r} is {array.dtype}{list(array.shape)}, which does not fit the step")
    history = History()
    history._rows = [{k: v if isinstance(v, int) else float(v) for k, v in row.items()} for row in manifest["history"]]
    history.steps.extend(tensors[_STEPS].tolist())
    history.step_losses.extend(tensors[_LOSSES].tolist())
    run = Run(
        model,
        step,
        lambda: evaluation,
        [Adapter(**fields) for fields in manifest["adapters"]],
        manifest["seed"],
        list(
            dict.fromkeys(
                [*manifest["sources"], *writing.files_of(model_path, model), *(origin.paths if origin else ())]
            )
        ),
        manifest["labels"],
        manifest["columns"],
        manifest["graphs"].removeprefix("graphs-"),
        Progress(**manifest["progress"]),
        history,
        {name.removeprefix(_BEST): array for name, array in tensors.items() if name.startswith(_BEST)},
        manifest.get("command"),
        base=origin,
        folder=_folder(model_path.with_name(_SIDE_FILES), manifest.get("folder")),
    )
    return run, state
