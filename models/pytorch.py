"""The same models written in PyTorch, and trained there from the same start on the same batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from models import diabetes as diabetes_model
from models import digits as digits_model
from models.minilm import ADAPTERS
from models.task import Arrays, Task

Tensors = dict[str, Tensor]
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class Twin:
    forward: Callable[[Tensors, bool], Tensor]  # from a batch, and whether this is training
    loss: Callable[[Tensor, Tensor], Tensor]
    optimizer: torch.optim.Optimizer
    weights: Tensors  # under the ONNX model's names

    def train(self, task: Task, steps: int | None = None) -> list[float]:
        """The loss of each step."""
        losses = []
        for batch in map(_tensors, islice((b for epoch in range(task.epochs) for b in task.batches(epoch)), steps)):
            loss = self.loss(self.forward(batch, True), batch["target"])
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        return losses

    def predict(self, inputs: Arrays) -> np.ndarray:
        with torch.no_grad():
            return self.forward(_tensors(inputs), False).cpu().numpy()


def _tensors(arrays: Arrays) -> Tensors:
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _weights(start: Arrays) -> Tensors:
    return {name: torch.tensor(array, requires_grad="running" not in name) for name, array in start.items()}


def _initializers(task: Task) -> Arrays:
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in task.model.graph.initializer}


def _trained(weights: Iterable[Tensor]) -> list[Tensor]:
    return [weight for weight in weights if weight.requires_grad]


def _standardised(x: Tensor, task: Task) -> Tensor:
    return (x - torch.tensor(task.train["x"].mean(0))) / torch.tensor(task.train["x"].std(0))


def diabetes(task: Task) -> Twin:
    w, seen = _weights(_initializers(task)), task.train["target"]

    def forward(batch: Tensors, training: bool) -> Tensor:
        gated = _standardised(batch["x"], task) * w["gate"].sigmoid()
        score = (gated @ w["hidden.weight"] + w["hidden.bias"]).tanh() @ w["out.weight"] + w["out.bias"]
        return score[:, 0] * float(seen.std()) + float(seen.mean())

    loss = partial(functional.smooth_l1_loss, beta=diabetes_model.SIGMA**-2)
    return Twin(forward, loss, torch.optim.AdamW(w.values(), lr=task.options["lr"]), w)


def _sgd(weights: Tensors, task: Task) -> torch.optim.SGD:
    ours = task.options["optimizer"]
    return torch.optim.SGD(_trained(weights.values()), ours.lr, ours.momentum, weight_decay=ours.weight_decay)


def breast_cancer(task: Task) -> Twin:
    w = _weights(_initializers(task))

    def modified_huber(scores: Tensor, labels: Tensor) -> Tensor:
        margin = scores[:, 0] * (2 * labels - 1)
        return torch.where(margin < -1, -4 * margin, (1 - margin).clamp(min=0) ** 2).mean()

    def forward(batch: Tensors, training: bool) -> Tensor:
        return _standardised(batch["x"], task) @ w["weight"] + w["bias"]

    return Twin(forward, modified_huber, _sgd(w, task), w)


def digits(task: Task) -> Twin:
    w = _weights(_initializers(task))

    def forward(batch: Tensors, training: bool) -> Tensor:
        x = batch["x"] / 16
        for block in range(len(digits_model.CHANNELS) - 1):
            mean, var, scale, shift = (
                w[f"norm{block}.{role}"] for role in ("running_mean", "running_var", "weight", "bias")
            )
            x = functional.conv2d(x, w[f"conv{block}.weight"], padding=1)
            x = functional.max_pool2d(functional.batch_norm(x, mean, var, scale, shift, training).relu(), 2)
        return x.flatten(1) @ w["out.weight"] + w["out.bias"]

    return Twin(forward, functional.cross_entropy, _sgd(w, task), w)


def minilm(task: Task, start: Arrays, encoder: Any = None) -> Twin:
    """`start` holds the Trainer's first weights, of which the head and the adapters are random."""
    if encoder is None:
        from transformers import BertModel

        encoder = BertModel.from_pretrained(PRETRAINED, add_pooling_layer=False)
    encoder.eval()  # the ONNX file has no Dropout
    encoder.requires_grad_("lora" not in task.options)
    w = _weights({name: array for name, array in start.items() if name.startswith("head.") or ".lora_" in name})

    def adapt(stem: str, module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        scale = (ADAPTERS.alpha or ADAPTERS.rank) / ADAPTERS.rank
        return output + inputs[0] @ w[f"{stem}.lora_A"] @ w[f"{stem}.lora_B"] * scale

    for name, module in encoder.named_modules():
        for key in w:
            if name and key.endswith(f"{name}.MatMul.lora_A"):
                module.register_forward_hook(partial(adapt, key.removesuffix(".lora_A")))

    def forward(batch: Tensors, training: bool) -> Tensor:
        tokens = encoder(**{name: tensor for name, tensor in batch.items() if name != "target"}).last_hidden_state
        mask = batch["attention_mask"][..., None]
        return (tokens * mask).sum(1) / mask.sum(1) @ w["head.weight"] + w["head.bias"]

    weights = {**dict(encoder.named_parameters()), **w}
    optimizer = torch.optim.AdamW(_trained(weights.values()), lr=task.options["lr"])
    return Twin(forward, functional.cross_entropy, optimizer, weights)


def twin(name: str, task: Task, start: Arrays) -> Twin:
    if name.startswith("minilm"):
        return minilm(task, start)
    return {"diabetes": diabetes, "breast_cancer": breast_cancer, "digits": digits}[name](task)
