"""Models of audio and of time series."""

from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import nn

from benchmarks.architectures.case import Batch, Case, Logits


def wav2vec2() -> Any:
    dropouts = ("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop")
    quiet: dict[str, Any] = dict.fromkeys((*dropouts, "mask_time_prob"), 0.0)
    config = transformers.Wav2Vec2Config(**quiet, num_hidden_layers=4, num_labels=12)
    return Logits(transformers.Wav2Vec2ForSequenceClassification(config), "input_values")


def whisper() -> Any:
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(use_cache=False))
    return Logits(model, "input_features", "decoder_input_ids")


class Forecaster(nn.Module):
    """Two layers of LSTM in both directions, which put the next value into one of 32 bins."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(32, 256, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(512, 32)

    def forward(self, x: Any) -> Any:
        return self.head(self.lstm(x)[0].mean(1))


class TemporalConvolutions(nn.Module):
    """Causal, dilated and gated, with residuals."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.first, self.head = nn.Conv1d(32, width, 1), nn.Linear(width, 32)
        self.gated = nn.ModuleList(nn.Conv1d(width, 2 * width, 3, dilation=2**depth) for depth in range(8))
        self.mixing = nn.ModuleList(nn.Conv1d(*pair, 1) for pair in pairwise([width] * 9))

    def forward(self, x: Any) -> Any:
        x = self.first(x.transpose(1, 2))
        for gated, mixing in zip(self.gated, self.mixing, strict=True):
            signal, gate = gated(nn.functional.pad(x, (2 * gated.dilation[0], 0))).chunk(2, 1)
            x = x + mixing(torch.tanh(signal) * torch.sigmoid(gate))
        return self.head(x.mean(2))


def _waves(rows: int, samples: int) -> Batch:
    return {"x": torch.randn(rows, samples), "target": torch.randint(12, (rows,))}


def _speech(rows: int, length: int) -> Batch:
    words = torch.randint(51865, (2, rows, length))
    return {"x": torch.randn(rows, 80, 3000), "decoder_input_ids": words[0], "target": words[1]}


def _series(rows: int, length: int) -> Batch:
    return {"x": torch.randn(rows, length, 32), "target": torch.randint(32, (rows,))}


CASES = {
    "wav2vec2": Case(wav2vec2, _waves, {"cuda": (16, 64000), "cpu": (2, 32000)}, free_axes=2),
    "lstm": Case(Forecaster, _series, {"cuda": (128, 96), "cpu": (32, 96)}, free_axes=2, is_traced=True),
    "whisper": Case(whisper, _speech, {"cuda": (16, 64), "cpu": (1, 64)}, is_held_out=True),
    "tcn": Case(TemporalConvolutions, _series, {"cuda": (64, 1024), "cpu": (8, 512)}, free_axes=2, is_held_out=True),
}
