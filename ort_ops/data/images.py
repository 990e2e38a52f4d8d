"""A folder of images, with a subfolder for each class, as a source of batches."""

from __future__ import annotations

import math
import os
import unicodedata
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ort_ops import arguments
from ort_ops.data import labels, pictures
from ort_ops.data.batches import Inputs
from ort_ops.data.ports import Port
from ort_ops.data.sources import Batches, Batching, Conventions, Openable, Rows, Source, Spread
from ort_ops.errors import InputError, some
from ort_ops.ir import dims

_IMAGENET_MEAN, _IMAGENET_STD, _USUAL_SIDE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224
_LEAST_AREA, _MOST_STRETCH = 0.35, 4 / 3  # of a random crop
_BATCHES_AHEAD, _AUGMENTING = 2, 2  # the second is a random stream, as in `sources`
_THREADS = min(os.cpu_count() or 1, 16)


@dataclass(frozen=True)
class ImageFolder(Openable):
    """Images in a subfolder for each class. They are fitted to the model's input, with channels first or last.

    `size` is a side, or (height, width), where the model leaves that open. Floats are (pixel / 255 - mean) / std, by
    default as for ImageNet. `channels` is "RGB" or "BGR". `augment` takes a random crop and mirrors half of the
    images, in training only; it may also be a function from a Pillow image and a NumPy Generator to an image.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    size: int | tuple[int, int] | None = None
    mean: float | Sequence[float] = _IMAGENET_MEAN
    std: float | Sequence[float] = _IMAGENET_STD
    channels: str = "RGB"
    augment: bool | Callable[[Any, np.random.Generator], Any] = True

    def __post_init__(self) -> None:
        if self.channels not in ("RGB", "BGR"):
            raise InputError(f"channels is {self.channels!r}, but must be 'RGB' or 'BGR'.")
        for name, lengths in (("size", (1, 2)), ("mean", (1, 3)), ("std", (1, 3))):
            given = [] if getattr(self, name) is None else np.ravel(np.array(getattr(self, name), object)).tolist()
            if given and len(given) not in lengths:
                raise InputError(f"{name} is {getattr(self, name)!r}, but must be 1 or {lengths[1]} numbers.")
            for number in given:
                if name == "size":
                    arguments.whole(name, number, 1)
                else:
                    arguments.number(name, number, above_zero=name == "std")

    @property
    def classes(self) -> list[str]:
        """The names of the subfolders that hold images, in the order of their numbers."""
        return sorted(dict.fromkeys(name for _, name in self._files), key=labels.folded)

    @cached_property
    def _files(self) -> list[tuple[Path, str]]:
        return self._find(lambda work, items: work(items))

    def _find(self, spread: Spread) -> list[tuple[Path, str]]:
        """Each is decoded once now, so that none fails after hours."""
        root = Path(self.path)
        try:
            entries = pictures.visible(root)
            found = [(path, entry.name) for entry in entries if entry.is_dir() for path in pictures.files_under(entry)]
        except OSError as error:
            raise InputError(f"Cannot read the folder '{error.filename}': {error.strerror}. Check the path.") from None
        with ThreadPoolExecutor(_THREADS) as threads:
            are_good = spread(lambda paths: list(threads.map(_can_be_decoded, paths)), [path for path, _ in found])
        bad = [path for (path, _), is_good in zip(found, are_good, strict=True) if not is_good]
        loose = [entry for entry in entries if not entry.is_dir()]
        for paths, reason in (
            (bad, "damaged, too large, or in a format such as HEIC"),
            (loose, "in no class's subfolder"),
        ):
            if names := [str(path.relative_to(root)) for path in paths if path.suffix.lower() in pictures.SUFFIXES]:
                warnings.warn(f"These images in '{root}' are {reason}, and are left out: {some(names)}.", stacklevel=2)
        good = [
            (path, unicodedata.normalize("NFC", name)) for (path, name), ok in zip(found, are_good, strict=True) if ok
        ]
        if not good:
            raise InputError(f"'{root}' has no images in subfolders. Put those of each class into one, such as cats/.")
        is_nested = all(path.parent.parent != root for path, _ in good)
        if is_nested and {labels.folded(name) for _, name in good} & {"train", "training"}:
            raise InputError(f"'{root}' seems to be split already. Pass its folder of training images.")
        return good

    def _open(self, inputs: Inputs, conventions: Conventions, spread: Spread) -> Source:
        if spread(lambda items: ["_files" not in vars(self) for _ in items], [None])[0]:
            vars(self)["_files"] = self._find(spread)
        ports, target = [port for port in inputs.entries.values() if port.target is None], inputs.labelled
        if len(ports) != 1 or len(inputs.entries) != 1 + (target is not None):
            raise InputError(f"A folder gives an image and a class, but the inputs are {some(inputs.entries)}.")
        arrays = {}
        if target is not None:
            names = np.array([name for _, name in self._files], object)
            if target.classes and len(self.classes) != target.classes and conventions.labels is None:
                raise InputError(
                    f"'{self.path}' has {len(self.classes)} classes, {some(self.classes)}, but the model tells "
                    f"{target.classes} apart. Give it a new head: add_head(model, {len(self.classes)}, replace=True) "
                    f"(--head {len(self.classes)} --replace-head)."
                )
            conventions.labels = conventions.labels or labels.learn(names, target)
            labels.encode(np.array(self.classes, object), conventions.labels, target)  # to find an unknown one now
            arrays[target.name] = names
        return _Images(arrays, np.arange(len(self._files)), inputs, conventions, self, _Format.of(ports[0], self))


def _can_be_decoded(path: Path) -> bool:
    try:
        return pictures.decode(path, 1) is not None
    except OSError:
        return False


@dataclass(frozen=True)
class _Format:
    """How the model wants an image."""

    port: Port
    height: int
    width: int
    depth: int
    has_channels_first: bool

    @staticmethod
    def of(port: Port, folder: ImageFolder) -> _Format:
        shape = (port.shape or ())[-3:]
        if len(port.shape or ()) not in (3, 4) or {shape[0], shape[2]}.isdisjoint((1, 3)):
            raise InputError(
                f"{port.name!r} is {dims.show(port.shape)}, but an image needs 1 or 3 channels, first or last."
            )
        is_first = shape[0] in (1, 3)
        stated, depth = (shape[1:], shape[0]) if is_first else (shape[:2], shape[2])
        asked = np.broadcast_to(folder.size or _USUAL_SIDE, 2).tolist()
        sides = [own if isinstance(own, int) else side for own, side in zip(stated, asked, strict=True)]
        if folder.size is not None and sides != asked:
            raise InputError(f"size is {folder.size}, but {port.name!r} is {dims.show(port.shape)}. Leave it out.")
        return _Format(port, *sides, depth, is_first)  # type: ignore[call-arg,arg-type]


def _random_box(image: Any, shape: float, random: np.random.Generator) -> tuple[float, ...]:
    """A part of the largest box that fits, whose width is about `shape` times its height."""
    area, stretch, across, down = random.uniform((_LEAST_AREA, -1, 0, 0), 1)
    shape *= _MOST_STRETCH**stretch
    height = min(image.height, image.width / shape) * math.sqrt(area)
    left, top = (image.width - height * shape) * across, (image.height - height) * down
    return left, top, min(left + height * shape, image.width), min(top + height, image.height)


@dataclass(frozen=True)
class _Images(Rows):
    folder: ImageFolder
    format: _Format

    def order(self, batching: Batching) -> list[int | None]:
        names = "/".join(self.folder._files[row][0].name for row in self.rows)
        return [*super().order(batching), zlib.crc32(os.fsencode(names))]

    def _take(self, rows: np.ndarray) -> dict[str, Any]:
        return self._batch(rows, [self._pixels(row, None) for row in rows])

    def batches(self, batching: Batching, epoch: int, skip: int = 0) -> Batches:
        """Threads decode the next batches while a step runs."""
        waiting: deque[tuple[np.ndarray, list[Future[np.ndarray]]]] = deque()
        threads, augmented = ThreadPoolExecutor(_THREADS, "ort-ops-images"), epoch if batching.augment else None

        def first() -> tuple[Any, np.ndarray]:
            rows, decoded = waiting.popleft()
            return self._batch(rows, [each.result() for each in decoded]), rows

        try:
            for rows in self._choices(batching, epoch, skip):
                waiting.append((rows, [threads.submit(self._pixels, row, augmented) for row in rows]))
                if len(waiting) > _BATCHES_AHEAD:
                    yield first()
            while waiting:
                yield first()
        finally:
            threads.shutdown(cancel_futures=True)

    def _batch(self, rows: np.ndarray, images: Sequence[np.ndarray]) -> dict[str, Any]:
        wanted = self.format
        shape = (
            (wanted.depth, wanted.height, wanted.width)
            if wanted.has_channels_first
            else (wanted.height, wanted.width, wanted.depth)
        )
        stacked = np.stack(images) if images else np.zeros((0, *shape), wanted.port.dtype)
        return {wanted.port.name: stacked, **{name: each[rows] for name, each in self.arrays.items()}}

    def _pixels(self, row: int, epoch: int | None) -> np.ndarray:
        """With an epoch it is augmented, in a way that only the seed, the epoch and the row decide."""
        pil, folder, wanted, path = pictures.pillow(), self.folder, self.format, self.folder._files[row][0]
        size, how = (wanted.width, wanted.height), pil.Image.Resampling.BILINEAR
        augment = folder.augment if epoch is not None else False
        try:
            image = pictures.decode(path, 2 * max(size))
        except OSError as error:
            raise InputError(f"Cannot read the image '{path}' any more: {error}") from None
        random = np.random.default_rng([self.conventions.seed, _AUGMENTING, epoch or 0, row]) if augment else None
        if random is not None and not callable(augment):
            image = image.resize(size, how, _random_box(image, wanted.width / wanted.height, random))
            image = pil.ImageOps.mirror(image) if random.random() < 0.5 else image
        else:
            image = pil.ImageOps.fit(augment(image, random) if callable(augment) else image, size, how)  # type: ignore[arg-type]
        pixels = np.asarray(image.convert("RGB" if wanted.depth == 3 else "L")).reshape(*size[::-1], wanted.depth)
        pixels = pixels[..., ::-1] if folder.channels == "BGR" else pixels
        pixels, shape = (pixels.transpose(2, 0, 1), (-1, 1, 1)) if wanted.has_channels_first else (pixels, (-1,))
        if wanted.port.dtype.kind in "iu":
            return pixels
        mean, std = (
            np.array(each if wanted.depth == 3 else np.mean(each), np.float32).reshape(shape)
            for each in (folder.mean, folder.std)
        )
        return (pixels.astype(np.float32, order="C") - 255 * mean) * (1 / (255 * std))
