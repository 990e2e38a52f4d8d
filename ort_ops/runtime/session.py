"""Opens a model on a back end."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import onnx_ir
import onnxruntime as ort

from ort_ops.errors import BackendError, Error, InputError
from ort_ops.ir import Graph
from ort_ops.ir.table import OPERATORS
from ort_ops.onnx_io import files
from ort_ops.passes.program import through_graph
from ort_ops.passes.schedule import lower
from ort_ops.runtime import backends, libraries, python_ops
from ort_ops.runtime.backends import provider_names

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_OUR_MESSAGE = re.compile(rf"\b(?:{'|'.join(operator.name for operator in OPERATORS.values())}) '.*?': .*", re.DOTALL)


@contextmanager
def _our_errors() -> Iterator[None]:
    """Raise what one of our operators complained of, rather than ONNX Runtime's account of it."""
    try:
        yield
    except Exception as error:
        # A node downstream may have tripped over a failed Python operator's empty output.
        if (caught := python_ops.take_error()) is not None:
            raise caught from None
        if found := _OUR_MESSAGE.search(str(error)):
            raise InputError(found.group().strip()) from None
        raise
    if (caught := python_ops.take_error()) is not None:
        raise caught


class Session(ort.InferenceSession):
    """An InferenceSession that raises our operators' complaints as `ort_ops.Error`."""

    backend: str
    _scratch: tempfile.TemporaryDirectory | None = None

    run = _our_errors()(ort.InferenceSession.run)
    run_with_ort_values = _our_errors()(ort.InferenceSession.run_with_ort_values)
    run_with_iobinding = _our_errors()(ort.InferenceSession.run_with_iobinding)
    run_with_ortvaluevector = _our_errors()(ort.InferenceSession.run_with_ortvaluevector)

    @cached_property
    def host_inputs(self) -> set[str]:
        """The inputs that it does not want on a GPU."""
        places = zip(self.get_inputs(), self.get_input_memory_infos(), strict=True)
        return {port.name for port, place in places if place.name != "Cuda"}

    def run_async(self, *arguments: Any, **keywords: Any) -> Any:
        if self.backend == "python":
            raise BackendError("run_async would lose a Python operator's errors. Use run, or another back end.")
        return super().run_async(*arguments, **keywords)


def session(model: files.ModelSource, backend: str = "auto", **keywords: Any) -> ort.InferenceSession:
    """Open a model on "cuda", "cpu", "python" or "standard"; "auto" takes the fastest that works here.

    Other keywords, such as `sess_options` and `providers`, go to ONNX Runtime.
    """
    return open_session(files.load(model), backend, **keywords)


def open_session(
    model: onnx_ir.Model, backend: str, sess_options: ort.SessionOptions | None = None, **keywords: Any
) -> Session:
    """`session`, for a model that is already loaded."""
    options, providers = sess_options or ort.SessionOptions(), keywords.pop("providers", None)
    if providers and keywords.get("provider_options"):  # ONNX Runtime's other way to say the same
        providers = list(zip_longest(providers, keywords.pop("provider_options"), fillvalue={}))
    backend = choose_backend(backend, providers)
    if lower.uses_our_operators(model):
        register_for(backend, options)
        model = through_graph(model, partial(lower_for, backend))
    return start(model, backend, options, providers, **keywords)


def start(model: onnx_ir.Model, backend: str, options: ort.SessionOptions, providers: Any, **keywords: Any) -> Session:
    """Open a model that is already fitted to the back end, with options that hold its library."""
    providers = backends.with_defaults(providers or backends.default_providers(backend))
    listed = provider_names(providers)
    if backends.CUDA in listed:
        options.use_deterministic_compute = True  # else some standard reductions use atomics
    keywords.setdefault("enable_fallback", 0)
    source, scratch = _stage(model, options)
    try:
        with _our_errors():  # folding constants may already run our operators
            opened = Session(source, options, providers, **keywords)
    except Error:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise BackendError(f"ONNX Runtime refused the model on the {backend} back end: {error}") from error
    if (backend == "cuda" or listed == [backends.CUDA]) and backends.CUDA not in opened.get_providers():
        raise BackendError("ONNX Runtime could not start its CUDA provider; its log says why. Run `ort-ops info`.")
    opened.backend, opened._scratch = backend, scratch
    return opened


def choose_backend(backend: str, listed: Any) -> str:
    """The back end for this name, given the providers that the user listed, if any."""
    providers = provider_names(listed)
    if providers and backends.CUDA not in providers:
        if backend == "cuda":
            raise BackendError(f"The cuda back end needs {backends.CUDA} among the providers. Add it, or choose 'cpu'.")
        if backend == "auto":
            return "cpu" if backends.problem("cpu") is None else "standard"
    device = backends.cuda_options(listed).get("device_id", "0")
    if not device.isdecimal():
        raise BackendError(f"The providers' device_id is {device!r}, but must be a whole number, 0 or more.")
    return backends.resolve("cuda" if backend == "auto" and providers == [backends.CUDA] else backend, int(device))


def lower_for(backend: str, g: Graph) -> None:
    """Replace our operators, unless the back end has kernels for them."""
    if backend not in libraries.NATIVE:
        (python_ops.lower if backend == "python" else lower.lower)(g)


def register_for(backend: str, options: ort.SessionOptions) -> None:
    if backend == "python":
        if options.execution_mode != ort.ExecutionMode.ORT_SEQUENTIAL:
            raise BackendError("The python back end needs ORT_SEQUENTIAL execution. Set it, or use another back end.")
        libraries.register_file(options, python_ops.library_path())
    elif backend in libraries.NATIVE:
        libraries.register(options, backend)


def _stage(model: onnx_ir.Model, options: ort.SessionOptions) -> tuple[bytes | str, tempfile.TemporaryDirectory | None]:
    """The model as ONNX Runtime takes it, leaving external weights where they are if it can."""
    external = files.external_tensors(model)
    folders = {str(tensor.base_dir) for tensor in external}
    if len(folders) <= 1 and files.weight_bytes(model) - sum(each.nbytes for each in external) <= files.LARGEST_PROTO:
        for folder in folders:
            options.add_session_config_entry(_DATA_FOLDER, folder)
        return onnx_ir.serde.serialize_model(model).SerializeToString(), None
    scratch = tempfile.TemporaryDirectory(prefix="ort-ops-", ignore_cleanup_errors=True)
    path = Path(scratch.name, "model.onnx")
    files.save(model, path)
    return str(path), scratch
