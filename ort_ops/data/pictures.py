"""Finds photographs as people keep them, and decodes each to upright RGB."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ort_ops.errors import InputError

# Pillow would hand some other formats, such as EPS, to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
SUFFIXES = frozenset(".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split())
_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__")


def pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise InputError("Images need Pillow. Run: pip install 'ort-ops[images]'") from None
    return PIL


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name not in _LITTER)


def files_under(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Links are followed, but not in a circle."""
    if (real := os.path.realpath(folder)) not in above:
        for path in visible(folder):
            if path.is_dir():
                yield from files_under(path, above | {real})
            elif path.is_file() or path.is_symlink():
                yield path


def decode(path: Path, least_side: int) -> Any:
    """A JPEG is decoded at the smallest scale that keeps both sides this long. Raises OSError for a bad file."""
    pil = pillow()
    pil.Image.init()
    try:
        with pil.Image.open(path, formats=[each for each in _FORMATS if each in pil.Image.OPEN]) as opened:
            opened.draft(None, (least_side, least_side))
            image = pil.ImageOps.exif_transpose(opened)
    except (SyntaxError, ValueError, EOFError, pil.Image.DecompressionBombError) as error:
        raise OSError(str(error)) from None
    if image.mode.startswith("I"):  # of 16 bits, which `convert` would clip
        image = pil.Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = pil.Image.alpha_composite(pil.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
