"""examples/web, started by its one command and used in headless Chromium."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from tests import helpers


def write_images(folder):
    """Pieces of scikit-learn's two photographs, in several formats. Returns the new ones, as the model takes them."""
    temple, flower = (Image.fromarray(image) for image in load_sample_images().images)
    for name in ("temple", "flower", "new", "bad"):
        (folder / name).mkdir()
    new = []
    for order, (name, photograph, left) in enumerate((("temple", temple, 20), ("flower", flower, 150))):
        for index, kind in enumerate(("jpg", "png", "webp", "gif")):
            corner = (left + 30 * index, 60 + 15 * index)
            photograph.crop((*corner, corner[0] + 240, corner[1] + 200)).save(folder / name / f"{index}.{kind}")
        new.append(photograph.crop((left, 40, left + 330, 370)).transpose(Image.Transpose.FLIP_LEFT_RIGHT))
        new[-1].save(folder / "new" / f"{order}.jpg")
    (folder / "bad/empty.png").touch()
    (folder / "bad/<i>notes.jpg").write_text("not an image")
    return np.stack([np.asarray(image.resize((128, 128)), np.float32).transpose(2, 0, 1) / 255 for image in new])


@pytest.fixture
def address(project, chromium, tmp_path):
    start = Path(__file__).parents[2] / "examples/web/start.py"
    command = [sys.executable, start, "--port", "0", "--folder", tmp_path / "build"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
        finally:
            server.terminate()


def curve(caption):
    last, steps, first = re.fullmatch(r"Loss (\S+) at step (\d+), from (\S+)", caption).groups()
    return float(last) / float(first), int(steps)


def test_a_visit(address, project, tmp_path):
    new = write_images(tmp_path)
    seen = json.loads(subprocess.check_output(["node", project / "drive_page.mjs", address, tmp_path], timeout=900))
    print(seen)
    assert seen["errors"] == seen["problems"] == [] and seen["backend"] == "WebAssembly"
    assert seen["withoutImages"] == ["“Class 1” has no images. Add some, or remove the class."]
    assert sorted(seen["badFiles"]) == [
        "“<i>notes.jpg” was left out: it is damaged, or not an image that this browser reads. Save it as JPEG or PNG.",
        "“empty.png” was left out: it is empty, or a folder. Choose the images themselves.",
    ]
    names = ["<b>temple</b>", "flower"]
    assert curve(seen["trained"])[0] < 0.3 and curve(seen["trained"])[1] == 5 and seen["guesses"] == names
    assert seen["stopped"]["status"].startswith("Stopped") and 6 <= curve(seen["stopped"]["curve"])[1] < 100
    assert seen["reloaded"] == {"curve": seen["stopped"]["curve"], "images": 8, "guesses": names}
    assert curve(seen["trainedAll"])[0] < 0.95 and "will appear" in seen["forgotten"]
    assert all(request.startswith((f"GET {address}", f"GET blob:{address}")) for request in seen["requests"])

    head, whole = (onnx.load(tmp_path / f"{name}.onnx") for name in ("head", "all"))
    assert helpers.predict(head, image=new).argmax(1).tolist() == [0, 1]
    assert helpers.trainer(head, loss="cross_entropy", trainable="head").labels == names
    moved = np.abs(helpers.initializers(whole)["conv1.weight"] - helpers.initializers(head)["conv1.weight"]).max()
    assert 1e-5 < moved < 1e-3
