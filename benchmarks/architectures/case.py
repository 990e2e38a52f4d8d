"""One architecture of the step benchmark: its module, its batches and its export."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

Batch = dict[str, Any]  # the model's inputs in order, then "target"


class Logits(nn.Module):
    """A model of transformers, whose inputs have these keywords."""

    def __init__(self, model: Any, *keywords: str) -> None:
        super().__init__()
        self.model, self._keywords = model, keywords

    def forward(self, first: Any, second: Any = None) -> Any:
        return self.model(**dict(zip(self._keywords, (first, second), strict=False))).logits


@dataclass(frozen=True)
class Case:
    build: Callable[[], Any]
    batch: Callable[..., Batch]
    sizes: Mapping[str, tuple[int, ...]]  # the batch's, by device
    free_axes: int = 1  # how many leading axes of each input may have any size
    is_held_out: bool = False  # from tuning, so that it shows what a new model can expect
    is_traced: bool = False  # the default exporter fixes the length of a recurrent layer
    spells_attention_out: bool = False  # in the export alone, where PyTorch 2.11 fails on the fused form

    def module(self) -> Any:
        """The same weights each time, all different: exporters merge equal ones."""
        torch.manual_seed(0)
        module = self.build()
        with torch.no_grad():
            for tensor in module.state_dict().values():
                if tensor.ndim == 1 and tensor.is_floating_point():
                    tensor.add_(torch.randn_like(tensor), alpha=0.01)
        return module.train()

    def batches(self, device: str, count: int) -> list[Batch]:
        torch.manual_seed(1)
        return [self.batch(*self.sizes[device]) for _ in range(count)]

    def export(self, path: Path) -> None:
        module, inputs = self.module().eval(), self.batch(*self.sizes["cuda"])
        del inputs["target"]
        for part in module.modules() if self.spells_attention_out else ():
            if hasattr(part, "config"):
                part.config._attn_implementation = "eager"
        free = {name: range(min(self.free_axes, x.ndim)) for name, x in inputs.items()}
        if self.is_traced:
            options: dict[str, Any] = {"dynamic_axes": {name: list(axes) for name, axes in free.items()}}
        else:
            has_batch_norm = any(isinstance(part, nn.BatchNorm2d) for part in module.modules())
            options = {
                "dynamic_shapes": tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free.values()),
                "optimize": not has_batch_norm,  # it would fold BatchNorm into the convolutions
            }
        rows = len(next(iter(inputs.values())))
        example = tuple(x[:2] if all(len(each) == rows for each in inputs.values()) else x for x in inputs.values())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            names = {"input_names": list(inputs), "output_names": ["logits"]}
            torch.onnx.export(module, example, path, dynamo=not self.is_traced, verbose=False, **names, **options)
