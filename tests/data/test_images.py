"""Folders of photographs."""

import numpy as np
import pytest

import ort_ops
from ort_ops import ImageFolder
from tests.helpers import assert_same_bits, load, normal, trainer

Image = pytest.importorskip("PIL.Image")
PIXELS = np.kron(np.uint8([[[250, 10, 10], [10, 250, 10]], [[10, 10, 250], [90, 90, 90]]]), np.ones((8, 8, 1), "uint8"))
PLAIN = {"mean": 0, "std": 1 / 255}


def mirror_model(shape=("n", 3, 16, 16), dtype="float32"):
    """Its second output is the image that it was fed."""
    g = ort_ops.Builder()
    x = g.input("x", dtype, shape).astype("float32")
    size = int(np.prod(shape[1:]))
    return g.model(logits=x.reshape(-1, size) @ g.weight("w", normal(size, 2) / size), seen=x * 1)


def folder(root, count=10):
    for number, name in enumerate(("cats", "dogs")):
        (root / name).mkdir(parents=True)
        for index in range(count):
            noise = np.random.default_rng([number, index]).integers(0, 120, (20 + index, 30, 3), np.uint8)
            Image.fromarray(noise + np.uint8([120 * number, 0, 0])).save(root / name / f"{index}.png")
    return root


def seen(root, model=None, **options):
    return trainer(model or mirror_model(), loss="cross_entropy").predict(ImageFolder(root, **options))["seen"]


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path, "JPEG", exif=exif, quality=100, subsampling=0)


def with_a_hole(path):
    alpha = np.where(PIXELS[..., :1] == 90, 0, 255).astype(np.uint8)
    Image.fromarray(np.concatenate([PIXELS, alpha], 2)).save(path, "PNG")


GREY = PIXELS[..., 0]
SAVED = {
    "rotated by EXIF": (rotated, PIXELS),
    "CMYK": (lambda path: Image.fromarray(PIXELS).convert("CMYK").save(path, "JPEG", quality=100), PIXELS),
    "grey": (lambda path: Image.fromarray(GREY).save(path, "PNG"), GREY[..., None]),
    "16 bits": (lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path, "TIFF"), GREY[..., None]),
    "palette": (lambda path: Image.fromarray(PIXELS).save(path, "GIF"), PIXELS),
    "alpha": (with_a_hole, np.where(PIXELS == 90, 255, PIXELS)),
    "wide": (lambda path: Image.fromarray(np.pad(PIXELS, ((0, 0), (9, 9), (0, 0)))).save(path, "BMP"), PIXELS),
}


@pytest.mark.parametrize("name", SAVED)
def test_an_image_arrives_as_a_viewer_shows_it(name, tmp_path):
    (tmp_path / "cats").mkdir()
    SAVED[name][0](tmp_path / "cats" / "Foto é.JPG")
    assert abs(seen(tmp_path, **PLAIN)[0].transpose(1, 2, 0) - SAVED[name][1]).max() < 4


def test_the_models_input_decides_layout_and_type(tmp_path):
    (tmp_path / "cats").mkdir()
    Image.fromarray(PIXELS).save(tmp_path / "cats" / "a.png")
    expected = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(seen(tmp_path, mirror_model(("n", 16, 16, 3)))[0], expected, atol=1e-5)
    as_bytes = seen(tmp_path, mirror_model(("n", 16, 16, 3), "uint8"), channels="BGR")
    np.testing.assert_array_equal(as_bytes[0], PIXELS[..., ::-1])
    assert abs(seen(tmp_path, mirror_model(("n", 1, 16, 16)), **PLAIN)[0, 0] - PIXELS @ [0.299, 0.587, 0.114]).max() < 1


def test_litter_is_passed_over_and_broken_images_are_named(tmp_path):
    clean, root = seen(folder(tmp_path / "clean", 2)), folder(tmp_path / "real", 2)
    whole = (root / "cats" / "0.png").read_bytes()
    for name in (".DS_Store", "cats/._0.png", "cats/Thumbs.db", "cats/notes.txt", ".git/a.png", "__MACOSX/cats/0.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(whole if name.endswith("png") else b"\0\1")
    (root / "cats" / "cut.png").write_bytes(whole[: len(whole) // 2])
    (root / "dogs" / "empty.jpg").touch()
    (root / "dogs" / "again").symlink_to(root / "dogs")
    with pytest.warns(UserWarning, match=r"damaged.*left out: 'cats/cut.png', 'dogs/empty.jpg'\.$"):
        np.testing.assert_array_equal(seen(root), clean)


def test_only_training_is_augmented_and_it_differs_by_epoch(tmp_path):
    draws = []

    def augment(image, random):
        draws.append(random.random())
        return image

    one = trainer(mirror_model(), loss="cross_entropy", lr=0.01)
    one.fit(ImageFolder(folder(tmp_path), augment=augment), 3, 4, validation=0.2, metrics="accuracy", progress=False)
    assert len(draws) == len(set(draws)) == 3 * 16
    assert one.labels == ["cats", "dogs"]
    assert one.history[-1]["val_accuracy"] == 1


def test_an_interrupted_run_resumes_to_the_same_bits(tmp_path):
    class Interrupt(ort_ops.callbacks.Callback):
        def on_step(self, trainer, loss):
            if trainer.history.steps[-1] == 7:
                raise RuntimeError("the power failed")

    data, fit = ImageFolder(folder(tmp_path / "photos")), {"validation": 0.2, "progress": False}
    whole, cut = (trainer(mirror_model(), loss="cross_entropy") for _ in range(2))
    whole.fit(data, 3, 4, **fit)
    with pytest.raises(RuntimeError, match="power"):
        cut.fit(data, 3, 4, checkpoint=tmp_path / "run", checkpoint_every=3, callbacks=Interrupt(), **fit)
    resumed = load(tmp_path / "run")
    assert resumed.steps == 6
    resumed.fit(data, 3, 4, **fit)
    assert_same_bits(resumed.state(), whole.state())


def test_folders_that_cannot_train_say_why(tmp_path):
    one = trainer(mirror_model(), loss="cross_entropy")
    folder(tmp_path / "split" / "train", 1), folder(tmp_path / "split" / "val", 1), folder(tmp_path / "three", 1)
    folder(tmp_path / "three" / "others", 1), (tmp_path / "empty").mkdir()
    for name, message in (
        ("split", "split already"),
        ("three", r"has 3 classes.*add_head\(model, 3"),
        ("empty", "no images in subfolders"),
        ("missing", "Cannot read the folder"),
    ):
        with pytest.raises(ort_ops.Error, match=message):
            one.fit(ImageFolder(tmp_path / name), progress=False)
