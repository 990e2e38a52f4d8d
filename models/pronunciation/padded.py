"""The same network in PyTorch, with each batch padded to its longest word."""

from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from models.pronunciation.network import AROUND, BEHIND, LONGEST, Sizes, Weights
from models.pronunciation.search import Step
from models.pronunciation.training import Recipe
from ort_ops import Ragged

_IGNORED = -100


class Twin:
    def __init__(self, sizes: Sizes, weights: Weights) -> None:
        self.sizes = sizes
        self.w = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}

    def padded(self, data: Ragged, pad_value: int = 0) -> list[Tensor]:
        return [torch.tensor(array) for array in data.to_padded(pad_value)]

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.w[f"{name}.weight"].T, self.w[f"{name}.bias"])

    def norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], self.w[f"{name}.scale"], self.w[f"{name}.shift"])

    def convolution(self, name: str, x: Tensor, shifts: tuple[int, ...]) -> Tensor:
        wide = functional.pad(x, (0, 0, -shifts[0], shifts[-1]))
        windows = torch.cat([wide[:, start : start + x.shape[1]] for start in range(len(shifts))], -1)
        return functional.glu(self.linear(name, windows))

    def embed(self, name: str, index: Tensor) -> Tensor:
        return functional.embedding(index, self.w[f"embed.{name}"])

    def encode(self, letters: Tensor, mask: Tensor) -> Tensor:
        before = torch.arange(letters.shape[1])
        after = (mask.sum(1, keepdim=True) - 1 - before).clamp(0, LONGEST - 1)
        x = self.embed("letter", letters) + self.embed("from_start", before.clamp(max=LONGEST - 1))
        x = x + self.embed("to_end", after)
        for name in (f"encoder{layer}" for layer in range(self.sizes.encoder_layers)):
            x = x + self.convolution(name, self.norm(name, x) * mask[..., None], AROUND)
        return self.linear("memory", self.norm("memory", x))

    def decode(self, memory: Tensor, mask: Tensor, said: Tensor) -> Tensor:
        def by_head(x: Tensor) -> Tensor:
            return x.unflatten(-1, (self.sizes.heads, -1)).transpose(1, 2)

        keys, values = map(by_head, memory.chunk(2, -1))
        step = torch.arange(said.shape[1]).clamp(max=LONGEST - 1)
        x = self.embed("phoneme", said) + self.embed("step", step)
        for layer in range(self.sizes.decoder_layers):
            x = x + self.convolution(f"decoder{layer}", self.norm(f"decoder{layer}", x), BEHIND)
            queries = by_head(self.linear(f"query{layer}", self.norm(f"query{layer}", x)))
            answers = functional.scaled_dot_product_attention(queries, keys, values, mask[:, None, None])
            x = x + self.linear(f"answer{layer}", answers.transpose(1, 2).flatten(2))
        x = x + functional.glu(self.linear("mix", self.norm("mix", x)))
        return self.linear("out", self.norm("out", x))

    def train(self, recipe: Recipe, steps: int | None = None) -> list[float]:
        """The loss of each step."""
        optimizer, warmup, losses = torch.optim.AdamW(self.w.values(), recipe.lr, fused=True), recipe.warmup, []
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: min(done / warmup, (recipe.steps - done) / (recipe.steps - warmup))
        )
        for batch in islice((each for epoch in range(recipe.epochs) for each in recipe.batches(epoch)), steps):
            letters, mask = self.padded(batch["letters"])
            scores = self.decode(self.encode(letters, mask), mask, self.padded(batch["said"])[0])
            target = self.padded(batch["target"], _IGNORED)[0]
            loss = functional.cross_entropy(scores.flatten(0, 1), target.flatten(), ignore_index=_IGNORED)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        return losses

    def speak(self, words: Ragged) -> Step:
        letters, mask = self.padded(words)
        with torch.no_grad():
            memory = self.encode(letters, mask)

        def step(beams: np.ndarray, said: np.ndarray) -> np.ndarray:
            word = torch.tensor(np.repeat(np.arange(len(beams)), beams))
            with torch.no_grad():
                scores = self.decode(memory[word], mask[word], torch.tensor(said))
            return scores[:, -1].log_softmax(-1).cpu().numpy()

        return step
