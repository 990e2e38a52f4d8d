"""The losses for masks, soft labels and unaligned sequences."""

import numpy as np
import pytest

import ort_ops
from ort_ops import losses
from tests.helpers import bare_weight, loss_and_gradients, normal, trainer

torch = pytest.importorskip("torch")
F = torch.nn.functional
SCORES = normal(3, 4, 5, 6) * 2
MASK, CLASSES = np.float32(normal(3, 4, 5, 6, seed=1) > 0.5), normal(3, 4, 5, 6, seed=2).argmax(1)
SHARES = torch.softmax(torch.tensor(normal(3, 4, 5, 6, seed=3)), 1).numpy()
TEXTS = np.array([[1, 1, 2], [3, -100, -100], [-100, -100, -100], [2, 3, 2]])


def overlap(p, y, places, is_dice):
    shared, both = (p * y).sum(places), (p + y).sum(places)
    return (1 - ((2 * shared + 1) / (both + 1) if is_dice else (shared + 1) / (both - shared + 1))).mean()


def binary_focal(x, y):
    right = x.sigmoid() * y + (1 - x.sigmoid()) * (1 - y)
    weights = (1 - right) ** 2 * (0.25 * y + 0.75 * (1 - y))
    return (F.binary_cross_entropy_with_logits(x, y, reduction="none") * weights).mean()


def focal(x, y):
    surprise = F.cross_entropy(x, y, reduction="none")
    return (surprise * (1 - (-surprise).exp()) ** 0.5)[y != -100].mean()


def one_hot(y):
    return F.one_hot(y, 4).movedim(-1, 1)


def ctc(x, y):
    return F.ctc_loss(x.log_softmax(2).transpose(0, 1), y.clamp(min=0), [x.shape[1]] * len(x), (y >= 0).sum(1).tolist())


CASES = {
    "dice": (losses.Dice(), MASK, lambda x, y: overlap(x.sigmoid(), y, (1, 2, 3), True)),
    "iou of soft masks": (losses.IoU(), SHARES, lambda x, y: overlap(x.sigmoid(), y, (1, 2, 3), False)),
    "dice with ignored pixels": (
        losses.Dice(),
        np.where(SHARES > 0.4, -100, MASK),
        lambda x, y: overlap(x.sigmoid() * (y >= 0), y * (y >= 0), (1, 2, 3), True),
    ),
    "dice of classes": (losses.Dice(axis=1), CLASSES, lambda x, y: overlap(x.softmax(1), one_hot(y), (2, 3), True)),
    "iou of classes": (losses.IoU(axis=1), CLASSES, lambda x, y: overlap(x.softmax(1), one_hot(y), (2, 3), False)),
    "binary focal": (losses.Focal(alpha=0.25), MASK, binary_focal),
    "focal": (losses.Focal(axis=1, gamma=0.5), np.where(CLASSES == 3, -100, CLASSES), focal),
    "soft labels": (losses.SoftCrossEntropy(axis=1), SHARES, F.cross_entropy),
    "distillation": (
        losses.Distillation(axis=1, temperature=3),
        normal(3, 4, 5, 6, seed=4) * 4,
        lambda x, y: F.kl_div((x / 3).log_softmax(1), (y / 3).softmax(1), reduction="none").sum(1).mean() * 9,
    ),
    "ctc": (losses.CTC(), TEXTS, ctc),
}


@pytest.mark.parametrize("ends_in_probabilities", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradient(name, ends_in_probabilities, backend):
    loss, target, reference = CASES[name]
    start = normal(4, 7, 5) if name == "ctc" else SCORES
    x, y = torch.tensor(start, dtype=torch.float64, requires_grad=True), torch.tensor(target)
    (expected := reference(x, y.double() if y.is_floating_point() else y)).backward()
    g = ort_ops.Builder()
    scores = g.input("x", "float32", ["n", *start.shape[1:]]) + g.weight("w", start)
    if ends_in_probabilities:
        scores = g.Sigmoid(scores) if loss.axis is None else g.Softmax(scores, axis=2 if name == "ctc" else 1)
    found, gradients = loss_and_gradients(g.model(y=scores), (start * 0, target), backend, loss=loss)
    assert found == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradients["w"], x.grad, atol=1e-6)


def test_ctc_takes_time_first_lengths_and_a_last_blank(device_backend):
    start, lengths = normal(7, 4, 5), np.array([7, 1, 3, 2])  # the last row is too short
    x = torch.tensor(start, requires_grad=True)
    counts = (TEXTS >= 0).sum(1).tolist()
    expected = F.ctc_loss(x.log_softmax(2), torch.tensor(TEXTS.clip(0)), lengths.tolist(), counts, 4, "mean", True)
    expected.backward()
    loss = losses.CTC(axis=0, blank=-1, lengths="frames", zero_infinity=True)
    batch = {"x": start * 0, "target": TEXTS, "frames": lengths}
    found, gradients = loss_and_gradients(bare_weight(start), batch, device_backend, loss=loss)
    assert found == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradients["w"], x.grad, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "target", "message"),
    [
        ("ctc", [[1, 1, 1], [2, -100, -100]], "row 0 of target needs 5 frames, but has 4"),
        ("ctc", [[1, 0], [2, 1]], "other than the blank"),
        ("ctc", [[1, 3], [2, 1]], "other than the blank"),
        ("ctc", [[-100, 1], [2, 1]], "followed only by the padding"),
        ("dice", np.full((2, 4, 3), 255.0), "from 0 to 1"),
        ("soft_cross_entropy", normal(2, 4, 3), "use distillation"),
    ],
)
def test_a_bad_target_is_named_and_changes_nothing(loss, target, message, device_backend):
    one = trainer(bare_weight(normal(2, 4, 3)), device_backend, loss=loss)
    with pytest.raises(ort_ops.Error, match=message):
        float(one.step((normal(2, 4, 3), target)))
    np.testing.assert_array_equal(one.weights()["w"], normal(2, 4, 3))
