"""English words from the CMU Pronouncing Dictionary, drawn in the fonts that come with Matplotlib."""

from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from models.pronunciation import dictionary

ORDINARY = ("DejaVuSans", "DejaVuSerif", "DejaVuSansMono", "STIXGeneral", "DejaVuSans-Bold", "STIXGeneralItalic")


def words(count: int, held_out: bool) -> list[str]:
    """No word is in both sets."""
    usable = sorted(word for word in dictionary.read()[held_out] if word.isalpha() and 4 <= len(word) <= 7)
    return np.random.default_rng(0).choice(usable, count, replace=False).tolist()


def font(name: str, size: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts" / "ttf" / f"{name}.ttf", size)


def line(text: str, font_name: str, width: int, random: np.random.Generator) -> np.ndarray:
    """As PaddleOCR takes it: [3, 48, width], from -1 to 1."""
    image = Image.new("RGB", (width, 48), tuple(random.integers(170, 256, 3)))
    place, ink = (random.uniform(2, 8), random.uniform(21, 27)), tuple(random.integers(0, 90, 3))
    ImageDraw.Draw(image).text(place, text, ink, font(font_name, random.uniform(28, 34)), "lm")
    return as_input(np.asarray(image) + random.normal(0, 6, (48, width, 3)))


def as_input(pixels: np.ndarray) -> np.ndarray:
    return (pixels.clip(0, 255).transpose(2, 0, 1) / 127.5 - 1).astype(np.float32)
