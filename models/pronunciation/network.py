"""Gated convolutions that stop at the ends of each word, and attention from every decoder state at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import ort_ops
from models.pronunciation.dictionary import LETTERS, PHONEMES
from ort_ops import ops

LONGEST = 32  # positions beyond this share an embedding
AROUND, BEHIND = (-1, 0, 1), (-2, -1, 0)  # what a convolution sees in the encoder, and in the decoder

Weights = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Sizes:
    width: int = 96
    heads: int = 4
    encoder_layers: int = 4
    decoder_layers: int = 1


def first_weights(sizes: Sizes) -> Weights:
    random, width = np.random.RandomState(0), sizes.width
    tables = {
        "letter": len(LETTERS),
        "phoneme": len(PHONEMES),
        "from_start": LONGEST,
        "to_end": LONGEST,
        "step": LONGEST,
    }
    weights = {f"embed.{name}": random.normal(0, 0.3, (rows, width)) for name, rows in tables.items()}

    def add(name: str, inputs: int, outputs: int, normed: bool = True) -> None:
        weights[f"{name}.weight"] = random.uniform(-1, 1, (inputs, outputs)) / np.sqrt(inputs)
        weights[f"{name}.bias"] = np.zeros(outputs)
        if normed:
            weights[f"{name}.scale"], weights[f"{name}.shift"] = np.ones(width), np.zeros(width)

    for layer in range(sizes.encoder_layers):
        add(f"encoder{layer}", len(AROUND) * width, 2 * width)
    add("memory", width, 2 * width)
    for layer in range(sizes.decoder_layers):
        add(f"decoder{layer}", len(BEHIND) * width, 2 * width)
        add(f"query{layer}", width, width)
        add(f"answer{layer}", width, width, normed=False)
    add("mix", width, 2 * width)
    add("out", width, len(PHONEMES))
    return {name: array.astype(np.float32) for name, array in weights.items()}


class Network:
    """Adds the network's parts to a graph. Every tensor has a row for each letter or phoneme of the batch."""

    def __init__(self, sizes: Sizes, weights: Weights) -> None:
        self.g, self.sizes = ort_ops.Builder(), sizes
        self.w = {name: self.g.weight(name, array) for name, array in weights.items()}

    def linear(self, name: str, x: Any) -> Any:
        return x @ self.w[f"{name}.weight"] + self.w[f"{name}.bias"]

    def norm(self, name: str, x: Any) -> Any:
        return self.g.LayerNormalization(x, self.w[f"{name}.scale"], self.w[f"{name}.shift"])

    def halves(self, x: Any) -> list[Any]:
        return self.g.node("Split", [x], {"axis": 1, "num_outputs": 2}, 2).outputs

    def gated(self, name: str, x: Any) -> Any:
        signal, gate = self.halves(self.linear(name, x))
        return signal * self.g.Sigmoid(gate)

    def places(self, tokens: Any) -> tuple[Any, Any, Any]:
        """For each row: its number, and how many rows of its sequence come before it, and after it."""
        bounds = tokens.offsets[-1].astype("float32")
        start, end = (ops.sequence_expand(each, tokens).astype("int64") for each in (bounds[:-1], bounds[1:]))
        row = self.g.Range(0, self.g.Size(tokens), 1)
        return row, row - start, end - 1 - row

    def neighbours(self, places: tuple[Any, Any, Any], shifts: tuple[int, ...]) -> Any:
        """The rows that a convolution sees from each row; -1 beyond the ends of its sequence."""
        row, before, after = (each[:, None] for each in places)
        return self.g.Where((-before <= shifts) & (after >= shifts), row + shifts, -1)

    def convolution(self, name: str, x: Any, neighbours: Any) -> Any:
        rows_and_zero = self.g.Concat(self.norm(name, x), np.zeros((1, self.sizes.width)), axis=0)
        return self.gated(name, self.g.Flatten(rows_and_zero[neighbours]))

    def embed(self, name: str, position: Any) -> Any:
        return self.w[f"embed.{name}"][self.g.Min(position, LONGEST - 1)]

    def encode(self, letters: Any) -> Any:
        """A key and a value for each letter, side by side."""
        places = self.places(letters)
        neighbours = self.neighbours(places, AROUND)
        x = self.w["embed.letter"][letters] + self.embed("from_start", places[1]) + self.embed("to_end", places[2])
        for layer in range(self.sizes.encoder_layers):
            x = x + self.convolution(f"encoder{layer}", x, neighbours)
        return self.linear("memory", self.norm("memory", x))

    def attend(self, queries: Any, keys: Any, values: Any) -> Any:
        """`keys` and `values` have a sequence for each query."""
        heads, size = self.sizes.heads, self.sizes.width // self.sizes.heads
        scores = (ops.sequence_expand(queries * size**-0.5, keys) * keys).reshape(-1, heads, size).sum(-1)
        shares = ops.sequence_softmax(scores)
        return self.g.Flatten(ops.sequence_pool(shares[..., None] * values.reshape(-1, heads, size)))

    def decode(self, memory: Any, said: Any) -> Any:
        """Scores for the phoneme after each of `said`, which has a sequence for each of `memory`."""
        # Each state gets the letters of its own word, and no others.
        keys, values = (ops.sequence_repeat(half, said.lengths[-1]) for half in self.halves(memory))
        places = self.places(said)
        neighbours = self.neighbours(places, BEHIND)
        x = self.w["embed.phoneme"][said] + self.embed("step", places[1])
        for layer in range(self.sizes.decoder_layers):
            x = x + self.convolution(f"decoder{layer}", x, neighbours)
            queries = self.linear(f"query{layer}", self.norm(f"query{layer}", x))
            x = x + self.linear(f"answer{layer}", self.attend(queries, keys, values))
        x = x + self.gated("mix", self.norm("mix", x))
        return self.linear("out", self.norm("out", x))

    def tokens(self, name: str) -> Any:
        return self.g.input(name, "int64", [name], levels=1)


def model(sizes: Sizes, weights: Weights) -> onnx.ModelProto:
    """The whole network, for training."""
    net = Network(sizes, weights)
    return net.g.model(scores=net.decode(net.encode(net.tokens("letters")), net.tokens("said")))


def encoder(sizes: Sizes, weights: Weights) -> onnx.ModelProto:
    net = Network(sizes, weights)
    return net.g.model(memory=net.encode(net.tokens("letters")))


def decoder(sizes: Sizes, weights: Weights) -> onnx.ModelProto:
    """One step of a beam search, in which word i has `beams[i]` hypotheses: the log-probabilities after each."""
    net = Network(sizes, weights)
    memory = net.g.input("memory", "float32", ["letters", 2 * sizes.width], levels=1)
    copies = ops.sequence_repeat(memory, net.g.input("beams", "int64", ["words"]))
    return net.g.model(next=net.g.LogSoftmax(ops.sequence_pool(net.decode(copies, net.tokens("said")), mode="last")))
