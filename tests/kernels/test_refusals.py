"""The internal operators' kernels name a bad attribute, or a bad combination of inputs, before they touch memory."""

import numpy as np
import pytest

from tests.kernels.harness import SPECS, raises, run


def ones(*shape):
    return np.ones(shape, np.float32)


Q, SQUARE, PIXEL, OFFSETS = ones(1, 1, 2), ones(2, 2), ones(1, 1, 1, 1), np.arange(2)
POOLED = [PIXEL, np.zeros(PIXEL.shape, np.uint8)]
KEYS = "keys must be 16 integers"


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Activation", [Q], {"function": "tanh"}, "function is 'tanh', but must be"),
        ("Activation", [Q], {"function": 1}, "function must be a string."),
        ("FusedAttention", [SQUARE], {}, "Q has shape [2, 2], but needs rank 3."),
        ("FusedAttention", [Q, Q], {}, "K and V come together."),
        ("FusedAttention", [Q, Q, Q, None, POOLED[1]], {}, "Blanks needs Bias."),
        (
            "FusedAttention",
            [Q, Q, Q, None, None, OFFSETS],
            {},
            "Spans has shape [2], but needs a span table's shape, [1, 1, 1, 3].",
        ),
        ("FusedAttention", [Q, Q, Q], {"dropout": 0.5}, "dropout needs Step."),
        *(("FusedAttention", [Q], {"dropout": ratio}, f"dropout is {ratio:g}, but") for ratio in (-0.5, 1.0)),
        *(
            ("FusedAttention", [Q], {"heads": heads, "kv_heads": shared}, f"heads is {heads}, but must be")
            for heads, shared in [(0, 1), (2**31, 1), (2, -1), (3, 2)]
        ),
        *(
            ("SeededDropout", [Q, np.array(0), np.array(0.5)], {"keys": keys}, KEYS)
            for keys in ([1], [-1] * 16, [2**29] * 16)
        ),
        ("BatchNormGrad", [Q], {"training": 1}, "X is required"),
        ("Conv2d", [PIXEL, PIXEL], {"strides": 1}, "strides is [], but needs 2 entries"),
        ("Conv2d", [PIXEL, PIXEL], {"strides": [1]}, "strides is [1], but needs 2 entries"),
        ("Conv2d", [PIXEL, PIXEL], {"strides": [1, 2**28 + 1]}, f"strides is [1, {2**28 + 1}], but needs"),
        ("Conv2d", [PIXEL, PIXEL], {"group": 2}, "W has shape [1, 1, 1, 1], which does not fit 1 channels"),
        ("Conv2d", [ones(1, 1, 1, 2), PIXEL], {"group": 2}, "W has shape [1, 1, 1, 1], which does not fit 2 channels"),
        ("Conv2d", [ones(1, 1, 1, 0), ones(2**31, 0, 1, 1)], {}, f"W has shape [{2**31}, 0, 1, 1], but needs fewer"),
        ("Conv2d", [ones(0, 2**28 + 1, 1, 1), PIXEL], {}, f"The image's size is {2**28 + 1} and"),
        *(
            ("Conv2d", [PIXEL, ones(0, 1, taps, 1)], {}, f"The image's size is 1 and the kernel's {taps},")
            for taps in (0, 2**28 + 1)
        ),
        ("MaxPool2dGrad", [*POOLED, np.array([-1, 1, 1, 1])], {}, "The images have shape [-1, 1, 1, 1]"),
        ("MaxPool2dGrad", [*POOLED, np.ones(4, np.int64), PIXEL, None, None, None, ones(1)], {}, "X needs dScale and"),
        ("CrossEntropyGrad", [SQUARE, OFFSETS, *np.ones((2, 1)), SQUARE], {"classes": -1}, "There are -1 classes"),
        *(("Linear", [SQUARE, SQUARE], {name: -1}, "skipped is") for name in ("skipped", "padding")),
        ("Linear", [SQUARE, SQUARE], {"padding": 2**31}, "skipped and padding must be less than 2^31."),
        ("Linear", [SQUARE, SQUARE, None, SQUARE], {"padding": 1}, "Addend and padding cannot be combined."),
        ("LinearGrad", [SQUARE, SQUARE], {"skipped": 3}, "X has 2 columns, so 3 cannot be left out."),
        ("LinearGrad", [SQUARE, SQUARE, None, OFFSETS], {}, "Indices needs an Addend."),
        (
            "SequencePoolGrad",
            [Q, OFFSETS, np.array(1)],
            {"mode": "max"},
            "mode is 'max', but must be one of sum, mean,",
        ),
        ("SequencePoolGrad", [Q, OFFSETS, np.array(-1)], {}, "Rows is -1, but must not be negative."),
        ("SequenceRepeat", [Q, OFFSETS, OFFSETS[None]], {}, "Repeats has shape [1, 2], but needs rank 1."),
        ("JoinThree", [Q] * 4, {"axis": 1}, "axis is 1, but must be 0 or -1."),
        ("JoinThree", [Q] * 5, {}, "has 5 inputs and 1 outputs, but needs 4 and 1 for each tensor."),
        ("JoinThree", [Q] * 8, {}, "has 8 inputs and 1 outputs, but needs 4 and 1 for each tensor."),
        ("IndexAdd", [ones(0, 1), OFFSETS[:0], np.array(2**59)], {}, f"A tensor of shape [{2**59}, 1] is too large."),
    ],
)
def test_the_mistake_is_named(device_backend, op, inputs, attributes, message):
    with raises(op, message):
        run(device_backend, op, inputs, [(1,)] + [None] * (len(SPECS[op].outputs) - 1), **attributes)
