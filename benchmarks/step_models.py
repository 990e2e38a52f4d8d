"""The models of the training-step benchmark, in PyTorch and as it exports them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn

Batch = dict[str, Any]  # the model's inputs in order, then "target"


class Encoder(nn.Module):
    """BERT at MiniLM's sizes, with mean pooling and two classes."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        config = transformers.BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        self.bert, self.head = transformers.BertModel(config, add_pooling_layer=False), nn.Linear(384, 2)

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        hidden = self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        kept = attention_mask[..., None].to(hidden.dtype)
        return self.head((hidden * kept).sum(1) / kept.sum(1))


class GPT2(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))

    def forward(self, input_ids: Any) -> Any:
        return self.model(input_ids=input_ids, use_cache=False).logits


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            *(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True)),
            *(nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)),
        )
        projection = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)]
        self.shortcut = nn.Sequential(*projection * (stride > 1))

    def forward(self, x: Any) -> Any:
        return torch.relu_(self.body(x) + self.shortcut(x))


def resnet18(classes: int = 1000) -> Any:
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *(Residual(before, after) for before, after in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)),
    )


def mlp() -> Any:
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10))


def _sentences(rows: int, length: int) -> Batch:
    lengths = torch.randint(length // 2, length + 1, (rows, 1))
    mask = (torch.arange(length) < lengths).long()
    tokens = torch.randint(1, 30522, (rows, length)) * mask
    return {"input_ids": tokens, "attention_mask": mask, "target": torch.randint(2, (rows,))}


def _text(rows: int, length: int) -> Batch:
    tokens = torch.randint(50257, (rows, length + 1))
    return {"input_ids": tokens[:, :-1].contiguous(), "target": tokens[:, 1:].contiguous()}


def _images(rows: int, side: int) -> Batch:
    return {"x": torch.randn(rows, 3, side, side), "target": torch.randint(1000, (rows,))}


def _vectors(rows: int) -> Batch:
    return {"x": torch.randn(rows, 784), "target": torch.randint(10, (rows,))}


@dataclass(frozen=True)
class StepModel:
    build: Callable[[], Any]
    batch: Callable[..., Batch]
    sizes: dict[str, tuple[int, ...]]  # the batch's, by device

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
        """With the default exporter, and a batch axis and a sequence axis of any size."""
        module, inputs = self.module().eval(), self.batch(*self.sizes["cuda"])
        del inputs["target"]
        free = [dict.fromkeys(range(1 if x.is_floating_point() else 2), torch.export.Dim.AUTO) for x in inputs.values()]
        has_batch_norm = any(isinstance(part, nn.BatchNorm2d) for part in module.modules())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                module,
                tuple(x[:2] for x in inputs.values()),
                path,
                input_names=list(inputs),
                output_names=["logits"],
                dynamic_shapes=tuple(free),
                optimize=not has_batch_norm,  # it would fold BatchNorm into the convolutions
                dynamo=True,
                verbose=False,
            )


MODELS = {
    "encoder": StepModel(Encoder, _sentences, {"cuda": (32, 128), "cpu": (8, 64)}),
    "gpt2": StepModel(GPT2, _text, {"cuda": (8, 512), "cpu": (2, 128)}),
    "resnet18": StepModel(resnet18, _images, {"cuda": (64, 224), "cpu": (8, 224)}),
    "mlp": StepModel(mlp, _vectors, {"cuda": (256,), "cpu": (64,)}),
}
