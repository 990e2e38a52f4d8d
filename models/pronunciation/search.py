"""Beam search over many words at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ort_ops
from models.pronunciation import network
from models.pronunciation.dictionary import MARK, PHONEMES, spelled
from ort_ops import Ragged

_WORDS_AT_ONCE = 128

# From the number of hypotheses of each word, and their phonemes so far, the log-probabilities of the next.
Step = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Encodes words, and gives the step for them.
Speaker = Callable[[Ragged], Step]


def speaker(sizes: network.Sizes, weights: network.Weights, backend: str, **keywords: Any) -> Speaker:
    encoder = ort_ops.session(network.encoder(sizes, weights), backend, **keywords)
    decoder = ort_ops.session(network.decoder(sizes, weights), backend, **keywords)

    def start(letters: Ragged) -> Step:
        memory = Ragged(*encoder.run(None, letters.to_dict("letters"))).to_dict("memory")

        def step(beams: np.ndarray, said: np.ndarray) -> np.ndarray:
            hypotheses = Ragged.from_lengths(said.reshape(-1), [said.shape[1]] * len(said))
            return decoder.run(None, {**memory, "beams": beams, **hypotheses.to_dict("said")})[0]

        return step

    return start


def pronounce(speak: Speaker, words: Sequence[str], width: int = 4) -> dict[str, list[int]]:
    """The likeliest phonemes that a beam of this width finds for each word."""
    found = []
    for start in range(0, len(words), _WORDS_AT_ONCE):
        letters = spelled(words[start : start + _WORDS_AT_ONCE])
        found += beam_search(speak(letters), len(letters), width, network.LONGEST)
    return dict(zip(words, found, strict=True))


def beam_search(step: Step, words: int, width: int, longest: int) -> list[list[int]]:
    said, scores = np.full((words, 1, 1), MARK), np.zeros((words, 1))
    best, best_scores, each_word = [list[int]()] * words, np.full(words, -np.inf), np.arange(words)[:, None]
    while (live := scores > best_scores[:, None]).any() and said.shape[2] <= longest:  # a score can only fall
        totals = np.full((*scores.shape, len(PHONEMES)), -np.inf)
        totals[live] = scores[live][:, None] + step(live.sum(1), said[live])
        ended = totals[..., MARK]
        for word in np.flatnonzero(ended.max(1) > best_scores):
            best[word], best_scores[word] = said[word, ended[word].argmax(), 1:].tolist(), ended[word].max()
        totals[..., MARK] = -np.inf
        flat = totals.reshape(words, -1)
        chosen = np.argsort(-flat, axis=1, kind="stable")[:, :width]
        parents, phonemes = np.divmod(chosen, len(PHONEMES))
        said, scores = np.dstack([said[each_word, parents], phonemes]), flat[each_word, chosen]
    return best
