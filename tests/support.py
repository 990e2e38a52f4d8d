"""Running models on any element type, and finite differences."""

import os
import shutil
import subprocess
from pathlib import Path
from zlib import crc32

import numpy as np
import onnx
import onnxruntime as ort

import ort_ops
from ort_ops.testing import running

FLOAT_TYPES = ["float32", "float64", "float16", "bfloat16"]
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
RANDOM = np.random.default_rng(0)  # restarted for each test
THOROUGH = bool(os.environ.get("ORT_OPS_THOROUGH"))


def rotation(root):
    """A number that changes with the commit: ORT_OPS_ROTATION, else from the commit's name, else from the sources."""
    if chosen := os.environ.get("ORT_OPS_ROTATION"):
        return int(chosen)
    if (root / ".git").exists() and shutil.which("git"):
        head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=root, capture_output=True, text=True)
        if head.returncode == 0:
            return int(head.stdout[:8], 16)
    sources = sorted(path for folder in ("ort_ops", "tests") for path in (root / folder).rglob("*.py"))
    return crc32(b"".join(path.read_bytes() for path in sources))


ROTATION = rotation(Path(__file__).parents[1])


def some(cases):
    """The third of these costly variations that ROTATION picks, or with ORT_OPS_THOROUGH all of them."""
    return list(cases) if THOROUGH else list(cases)[ROTATION % 3 :: 3]


def is_float(array):
    return array is not None and array.dtype.name in FLOAT_TYPES


def open_session(model, backend="standard"):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # so that AddressSanitizer sees each tensor
    return ort_ops.session(model, backend, sess_options=options)


def run(model, feeds, backend="standard"):
    """All outputs by name, of a model or a session."""
    return running.run(model if isinstance(model, ort.InferenceSession) else open_session(model, backend), feeds)


def assert_close(actual, expected, tolerance, label=""):
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, label
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    np.testing.assert_allclose(
        actual.astype(np.float64), expected, rtol=tolerance, atol=tolerance * scale, err_msg=label
    )


def finite_differences(function, x, step=1e-6):
    """The gradient of a scalar function, one element at a time."""
    gradient = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        shift = np.zeros(x.shape)
        shift[index] = step
        gradient[index] = (function(np.asarray(x + shift)) - function(np.asarray(x - shift))) / (2 * step)
    return gradient


def parse(text, opset=18, **domains):
    """A model from ONNX's text format."""
    imports = "".join(f', "{name.replace("_", ".")}": {version}' for name, version in domains.items())
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{imports}]>\n{text}')
