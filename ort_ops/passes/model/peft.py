"""Adapters in the format of Hugging Face's PEFT: a config, and a safetensors file."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from ort_ops.errors import ModelError, some
from ort_ops.passes.model.layers import Layer

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(A|B|magnitude_vector)(?:\.weight)?")
_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
# Where transformers differs from onnxruntime-genai's builder, by the type of model.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_FUSING_TYPES, _RENAMED = ("phi3",), {"phi": {"o_proj": "dense"}}


@dataclass(frozen=True)
class Factors:
    """One module's adapter, laid out as in PyTorch."""

    down: np.ndarray  # [rank, inputs]
    up: np.ndarray  # [outputs, rank]
    scale: float
    magnitude: np.ndarray | None = None


def read(folder: str | os.PathLike[str]) -> tuple[dict[str, Factors], float]:
    """The adapters by module, and their dropout."""
    root = Path(folder).parent if Path(folder).name in (CONFIG, WEIGHTS) else Path(folder)
    try:
        config, parts = json.loads((root / CONFIG).read_bytes()), dict[str, dict[str, np.ndarray]]()
        if config.get("peft_type", "LORA") != "LORA":
            raise ModelError(f"they are of the type {config['peft_type']!r}, and only LORA is read")
        for name, tensor in sorted(safetensors.deserialize((root / WEIGHTS).read_bytes()), key=lambda pair: pair[0]):
            if (key := _KEY.fullmatch(name)) is None:
                raise ModelError(f"{name!r} is no part of a plain LoRA or DoRA. Merge it into the model with PEFT")
            array = np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]]).reshape(tensor["shape"])
            parts.setdefault(key[1], {})[key[2]] = array.astype(np.float32)
        found = {module: _factors(module, own, config) for module, own in parts.items()}
        if not found:
            raise ModelError(f"{WEIGHTS} holds no tensor")
        return found, float(config.get("lora_dropout") or 0)
    except OSError as error:
        cause = f"'{error.filename}': {error.strerror}. PEFT's save_pretrained writes {CONFIG} and {WEIGHTS}"
    except KeyError as error:
        cause = f"they lack {error}. Save them again"
    except ModelError as error:
        cause = str(error)
    except (ValueError, TypeError, AttributeError, re.error, safetensors.SafetensorError) as error:
        cause = f"a file is damaged ({error}). Download or save it again"
    raise ModelError(f"Cannot read the adapters in '{folder}': {cause}.")


def _factors(module: str, parts: Mapping[str, np.ndarray], config: Mapping[str, Any]) -> Factors:
    patterns = (config.get("alpha_pattern") or {}).items()
    alpha = next((each for key, each in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), config["lora_alpha"])
    down, up, magnitude = parts["A"], parts["B"], parts["magnitude_vector"] if config.get("use_dora") else None
    if down.ndim < 2 or up.ndim < 2 or not len(down) == up.shape[1] > 0:
        raise ValueError(f"A and B of {module!r} have the shapes {list(down.shape)} and {list(up.shape)}")
    return Factors(down, up, alpha / (math.sqrt(len(down)) if config.get("use_rslora") else len(down)), magnitude)


def _is_same(module: str, other: str) -> bool:
    """An exporter may have seen the model inside a wrapper, or without its outermost parts."""
    return f".{module}".endswith(f".{other}") or f".{other}".endswith(f".{module}")


def _layers_for(module: str, layers: Sequence[Layer]) -> list[Layer]:
    parent, _, name = module.rpartition(".")
    renamed = [(ours,) for names in _RENAMED.values() for ours, theirs in names.items() if theirs == name]
    for names in ((name,), _FUSED.get(name, ()), *renamed):
        wanted = [f"{parent}.{each}".lstrip(".") for each in names]
        found = [
            [x for x in layers if x.module == path] or [x for x in layers if x.module and _is_same(x.module, path)]
            for path in wanted
        ]
        if found and all(len(each) == 1 for each in found):
            return [each[0] for each in found]
    raise ModelError(
        f"The adapters have one for {module!r}, but the model has no single layer of that name. Its layers are "
        f"{some(layer.module for layer in layers)}. Are they for this model?"
    )


def matched(adapters: Mapping[str, Factors], layers: Sequence[Layer]) -> dict[Layer, Factors]:
    """In the layers' order. A module that the file has in several pieces gives each its own copy of A."""
    found = {}
    for module, whole in adapters.items():
        pieces = _layers_for(module, layers)
        inputs, _, *window = pieces[0].shape
        bounds = np.cumsum([0, *(layer.shape[1] for layer in pieces)])
        fits = whole.down.shape[1:] == (inputs, *window) and whole.up.shape == (
            bounds[-1],
            len(whole.down),
            *[1] * len(window),
        )
        if not fits or (whole.magnitude is not None and whole.magnitude.shape != (bounds[-1],)):
            raise ModelError(
                f"The adapter for {module!r} takes {whole.down.shape[1]} inputs to {len(whole.up)} outputs, but the "
                f"model's layer takes {inputs} to {bounds[-1]}. Is it for another size of model?"
            )
        for layer, begin, end in zip(pieces, bounds, bounds[1:], strict=False):
            magnitude = None if whole.magnitude is None else whole.magnitude[begin:end]
            found[layer] = replace(whole, up=whole.up[begin:end], magnitude=magnitude)
    return {layer: found[layer] for layer in layers if layer in found}


def _fused(name: str, pieces: Sequence[Factors | None]) -> Factors:
    """One adapter whose rank is the sum of theirs."""
    own = [piece for piece in pieces if piece is not None]
    if len(own) < len(pieces):
        raise ModelError(
            f"In transformers {name!r} is one layer, of which only a part has an adapter. Train all of its parts."
        )
    down = np.concatenate([piece.down for piece in own])
    up, row, column = np.zeros((sum(len(piece.up) for piece in own), len(down)), np.float32), 0, 0
    for piece in own:
        up[row : row + len(piece.up), column : column + len(piece.down)] = piece.up * piece.scale
        row, column = row + len(piece.up), column + len(piece.down)
    magnitudes = [piece.magnitude for piece in own if piece.magnitude is not None]
    return Factors(down, up, 1.0, np.concatenate(magnitudes) if magnitudes else None)


def _as_in_transformers(adapters: Mapping[str, Factors], model_type: str | None) -> dict[str, Factors]:
    found = {}
    for module, factors in adapters.items():
        parent, dot, name = module.rpartition(".")
        whole = next((each for each, names in _FUSED.items() if name in names and model_type in _FUSING_TYPES), None)
        if whole is None:
            found[parent + dot + _RENAMED.get(str(model_type), {}).get(name, name)] = factors
        else:
            path = f"{parent}.{whole}"
            found[path] = _fused(path, [adapters.get(f"{parent}.{each}") for each in _FUSED[whole]])
    return found


def to_files(adapters: Mapping[str, Factors], dropout: float, model_type: str | None) -> dict[str, bytes]:
    adapters, tensors = _as_in_transformers(adapters, model_type), {}
    for module, factors in adapters.items():
        parts = {"A.weight": factors.down, "B.weight": factors.up, "magnitude_vector": factors.magnitude}
        for name, array in parts.items():
            if array is not None:
                tensors[f"base_model.model.{module}.lora_{name}"] = np.ascontiguousarray(array, np.float32)
    settings = {module: (len(each.down), each.scale * len(each.down)) for module, each in adapters.items()}
    (rank, alpha), _ = Counter(settings.values()).most_common(1)[0]
    config = {
        "peft_type": "LORA",
        "target_modules": list(adapters),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: own for module, (own, _) in settings.items() if own != rank},
        "alpha_pattern": {module: own for module, (_, own) in settings.items() if own != alpha},
        "lora_dropout": dropout,
        "use_dora": any(each.magnitude is not None for each in adapters.values()),
        "bias": "none",
    }
    return {CONFIG: json.dumps(config, indent=1).encode(), WEIGHTS: safetensors.numpy.save(tensors, {"format": "pt"})}
