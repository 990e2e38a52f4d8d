"""What `python -m models pronunciation` does."""

from pathlib import Path

import numpy as np
import onnx

from models.pronunciation import dictionary, network, search
from models.pronunciation.training import Recipe

_SHOWN = 5


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    sizes = network.Sizes()
    onnx.save(network.model(sizes, network.first_weights(sizes)), folder / "model.onnx")
    for file, entries in zip(("train", "test"), dictionary.read(), strict=True):
        examples = dictionary.examples(entries)
        arrays = {key: array for name, data in examples.items() for key, array in data.to_dict(name).items()}
        np.savez(folder / f"{file}.npz", allow_pickle=False, **arrays)
    print(f"Wrote model.onnx, train.npz and test.npz to {folder}.")


def run(backend: str, with_pytorch: bool) -> None:
    known, held_out = dictionary.read()
    recipe, words = Recipe(dictionary.examples(known)), list(held_out)
    trainer = recipe.trainer(backend)
    history = trainer.fit(recipe.batches, recipe.epochs)
    ours = search.pronounce(search.speaker(recipe.sizes, trainer.weights(), backend), words)
    guesses = {f"ort-ops ({trainer.backend})": ours}
    for word in words[:: len(words) // _SHOWN]:
        print(f"{word}: {' '.join(dictionary.PHONEMES[index] for index in ours[word])}")
    if with_pytorch:
        from models.pronunciation.padded import Twin

        twin = Twin(recipe.sizes, network.first_weights(recipe.sizes))
        gaps = np.abs(np.subtract(history.step_losses, twin.train(recipe)))
        print(f"Largest gap to PyTorch's loss: {gaps[:50].max():.1e} in 50 steps, {gaps.max():.1e} in all {len(gaps)}")
        guesses["PyTorch, padded"] = search.pronounce(twin.speak, words)
    print(f"Held-out word and phoneme error, on {len(words)} words:")
    for name, found in guesses.items():
        word_error, phoneme_error = dictionary.error_rates(found, held_out)
        print(f"  {word_error:.2%}  {phoneme_error:.2%}  {name}")
