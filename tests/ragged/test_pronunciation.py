"""The attention model in models/, against the same model, padded, in PyTorch."""

from functools import cache
from itertools import islice, product

import numpy as np
import onnxruntime as ort
import pytest

from models.pronunciation import dictionary, network, search
from models.pronunciation.training import Recipe

SIZES = network.Sizes(width=32, heads=2, encoder_layers=1, decoder_layers=1)
COMPARED = 20  # steps

sides = cache(dictionary.read)


def test_the_split_and_the_scores():
    known, held_out = sides()
    assert known.keys().isdisjoint(held_out) and len(known) > 15 * len(held_out) > 75_000
    said = [[dictionary.PHONEMES[index] for index in each] for each in (known | held_out)["read"]]
    assert said == [["R", "EH", "D"], ["R", "IY", "D"]]
    assert dictionary.edit_distance(b"kitten", b"sitting") == 3
    entries = {"right": [[1, 2, 3], [1, 4]], "wrong": [[5, 6, 7]]}
    assert dictionary.error_rates({"right": [1, 4], "wrong": [6, 8]}, entries) == (1 / 2, 2 / 5)


def test_a_wide_beam_finds_what_trying_everything_finds():
    words, count = 6, len(dictionary.PHONEMES)
    # Each word's log-probabilities depend on the place and on the last phoneme. Only 3 phonemes ever come.
    table = np.full((words, 4, count, count), -np.inf)
    table[..., :4] = np.log(np.random.RandomState(0).dirichlet([0.2, 1, 1, 1], table.shape[:3]))

    def step(beams, said):
        return table[np.repeat(np.arange(words), beams), said.shape[1] - 1, said[:, -1]]

    def score(word, phonemes):
        return table[word, range(len(phonemes) + 1), [0, *phonemes], [*phonemes, 0]].sum()

    everything = [list(each) for length in range(4) for each in product((1, 2, 3), repeat=length)]
    best = [max(everything, key=lambda each, word=word: score(word, each)) for word in range(words)]
    assert search.beam_search(step, words, 27, 4) == best != search.beam_search(step, words, 1, 4)


def test_it_trains_as_pytorch_does_and_learns_to_pronounce_new_words(device_backend):
    padded = pytest.importorskip("models.pronunciation.padded")
    known, held_out = sides()
    subset, words = dict(islice(known.items(), 0, None, 12)), list(held_out)[::40]
    recipe = Recipe(dictionary.examples(subset), SIZES, epochs=1, batch_size=32, lr=0.02, warmup=10)
    trainer = recipe.trainer(device_backend, threads=1)

    losses = trainer.fit(recipe.batches, progress=False).step_losses

    expected = padded.Twin(SIZES, network.first_weights(SIZES)).train(recipe, COMPARED)
    np.testing.assert_allclose(losses[:COMPARED], expected, rtol=1e-4)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    guesses = search.pronounce(search.speaker(SIZES, trainer.weights(), device_backend, sess_options=options), words)
    theirs = search.pronounce(padded.Twin(SIZES, trainer.weights()).speak, words)
    assert sum(guesses[word] != theirs[word] for word in words) <= 2  # rounding may decide a near tie
    word_error, phoneme_error = dictionary.error_rates(guesses, held_out)
    assert word_error < 0.85 and phoneme_error < 0.3
