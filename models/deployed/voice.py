"""Silero's voice detector learns to hear speech among loud alarms.

Two of Piper's voices, made from public-domain recordings, speak the words. The labels come from the clean speech's
loudness. The held-out recordings have the other voice.
"""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from scipy import ndimage, signal

import ort_ops
from models.deployed import files, lettering
from models.pronunciation import dictionary

SCORE, ROWS = "F1 of the chunks with speech", 128
_RATE, _CHUNK, _CONTEXT, _CHUNKS = 16000, 512, 64, 128  # each chunk comes with the end of the last one
# In the order of the dictionary's phonemes.
_IPA = ". ɑː æ ə ɔː aʊ aɪ b tʃ d ð ɛ ɚ eɪ f ɡ h ɪ iː dʒ k l m n ŋ oʊ ɔɪ p ɹ s ʃ t θ ʊ uː v w j z ʒ".split()  # noqa: RUF001


def _phrases(speaker: str, count: int, held_out: bool) -> list[np.ndarray]:
    name = f"en/en_US/{speaker}/medium/en_US-{speaker}-medium.onnx"
    model, settings = (Path(hf_hub_download("rhasspy/piper-voices", name + end)) for end in ("", ".json"))
    session, numbers = files.plain_session(model), json.loads(settings.read_bytes())["phoneme_id_map"]
    pronunciations, phrases = dictionary.read()[held_out], []
    for words in np.reshape(lettering.words(2 * count, held_out), (count, 2)):
        sounds = " ".join("".join(_IPA[each] for each in pronunciations[word][0]) for word in words)
        ids = np.array([[numbers[each][0] for each in "_".join(f"^{sounds}$")]])
        feeds = {"input": ids, "input_lengths": [ids.size], "scales": np.array([0, 1, 0], np.float32)}  # no randomness
        phrases.append(signal.resample_poly(session.run(None, feeds)[0].ravel(), _RATE, 22050))
    return phrases


def _recording(phrases: list[np.ndarray], random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    speech, time = np.zeros(_CHUNKS * _CHUNK), np.arange(_CHUNKS * _CHUNK) / _RATE
    phrase = phrases[random.integers(len(phrases))][: len(speech) // 2]
    start = random.integers(len(speech) - len(phrase))
    speech[start : start + len(phrase)] = phrase / phrase.std() * 0.02
    is_speech = ndimage.binary_closing(speech.reshape(-1, _CHUNK).std(1) > 0.003, np.ones(6))
    noise = signal.lfilter([1], [1, -0.9], random.normal(0, 0.01, len(time)))
    for _ in range(3):
        pitch = random.uniform(150, 900) * (1 + 0.3 * np.sin(time * random.uniform(3, 30)))
        noise += 0.06 * signal.sawtooth(2 * np.pi * pitch.cumsum() / _RATE) * (np.sin(time * random.uniform(2, 12)) > 0)
    chunks = np.lib.stride_tricks.sliding_window_view(np.pad(speech + noise, (_CONTEXT, 0)), _CONTEXT + _CHUNK)
    return chunks[::_CHUNK].astype(np.float32), is_speech[:, None].astype(np.float32)


def write(folder: Path, rows: int) -> None:
    files.fetch("voice", folder / "model.onnx")
    random = np.random.default_rng(0)
    for name, count, speaker in (("train", rows, "ljspeech"), ("test", rows // 2, "john")):
        phrases = _phrases(speaker, max(count // 4, 1), name == "test")
        chunks, target = zip(*(_recording(phrases, random) for _ in range(count)), strict=True)
        np.savez(folder / f"{name}.npz", input=chunks, sr=_RATE, target=target)


def train(folder: Path, backend: str) -> None:
    trainer = ort_ops.Trainer(
        folder / "model.onnx", backend, loss="binary_cross_entropy", lr=3e-4, carry={"state": "stateN"}, frozen="*stft*"
    )
    trainer.fit(folder / "train.npz", epochs=4, batch_size=8)
    trainer.export(folder / "tuned.onnx")


def score(model: Path, folder: Path) -> float:
    session, test, heard = files.plain_session(model), np.load(folder / "test.npz"), []
    state = np.zeros((2, len(test["target"]), 128), np.float32)
    for chunks in test["input"].swapaxes(0, 1):
        output, state = session.run(None, {"input": chunks, "state": state, "sr": test["sr"]})
        heard.append(output > 0.5)
    found, wanted = np.stack(heard, 1), test["target"] > 0
    return float(2 * (found & wanted).sum() / (found.sum() + wanted.sum()))
