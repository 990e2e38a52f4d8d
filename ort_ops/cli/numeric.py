"""The tests that `ort-ops check` runs after its survey."""

import zipfile
from collections.abc import Callable, Sequence

import numpy as np

from ort_ops import api
from ort_ops.errors import BackendError, Error, InputError
from ort_ops.onnx_io import files
from ort_ops.passes.model.weights import trainable_initializers
from ort_ops.passes.program import import_model
from ort_ops.testing import Mismatch, check_backends, check_gradients
from ort_ops.testing.made_up import made_up_feeds

_PROBES, _MOST_WEIGHTS = 4, 24  # keeps a large model to seconds


def read_feeds(path: str) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(
            f"Cannot read '{path}' as an .npz of numeric arrays: {error} Save it with numpy.savez."
        ) from None


def run(model: str, feeds_path: str | None, output: str | None, weights: Sequence[str]) -> int:
    """Print each test's result; 1 if one found a mismatch. A test that cannot run on made-up inputs says so."""
    program = import_model(files.load(model))
    g, of = program.builder, output or next(iter(program.outputs))
    # Adapters exist only in training, so with them the model's own weights stand in.
    stored = [name for name in weights if name in program.source.graph.initializers]
    stored = stored or [str(value.name) for value in trainable_initializers(g, program.source)]
    wrt = [
        stored[index]
        for index in np.unique(np.linspace(0, len(stored) - 1, _MOST_WEIGHTS).round().astype(int))
        if stored
    ]
    given = (
        None
        if feeds_path is None
        else {name: array for name, array in read_feeds(feeds_path).items() if name in g.inputs}
    )

    def gradients(feeds: dict[str, np.ndarray]) -> str:
        checked = check_gradients(model, feeds, of=of, wrt=wrt or None, probes=_PROBES)
        return f"agree with finite differences, for {len(checked)} of {max(len(stored), len(checked))} tensors"

    def backends(feeds: dict[str, np.ndarray]) -> str:
        return f"{', '.join(check_backends(api.grad(model, of, wrt or None, suffix='/gradient'), feeds))} agree"

    print(f"\nTests on {feeds_path or 'made-up inputs'}")
    tests: dict[str, Callable[..., str]] = {"gradients": gradients, "back ends": backends}
    failed = False
    for title, test in tests.items():
        try:
            print(f"  {title}: {test(made_up_feeds(g) if given is None else given)}")
        except Mismatch as error:
            print(f"  {title}: FAILED. {error}")
            failed = True
        except Error as error:
            if given is not None:
                raise
            hint = " Give real inputs with --feeds." * isinstance(error, BackendError | InputError)
            print(f"  {title}: NOT TESTED. {error}{hint}")
    return int(failed)
