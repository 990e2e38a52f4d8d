"""Tensors that stay on the device from one run of a session to the next."""

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort

from ort_ops.runtime.backends import CUDA

NEXT = "next/"


class State:
    """Two sets of buffers: a run reads one and writes the other, and `advance` swaps them.

    So no update can overtake a node that still needs the old value, and a run that fails changes nothing.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], session: ort.InferenceSession) -> None:
        cuda = session.get_provider_options().get(CUDA)
        device = ("cpu", 0) if cuda is None else ("cuda", int(cuda.get("device_id", 0)))

        def allocate(array: np.ndarray) -> ort.OrtValue:
            # The host reads the counters, which should not make it wait for the device.
            place = device if array.ndim else ("cpu", 0)
            return ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype, *place)

        self._sets = tuple({name: allocate(array) for name, array in arrays.items()} for _ in range(2))
        for name, array in arrays.items():
            self.write(name, array)

    @property
    def names(self) -> list[str]:
        return list(self._sets[0])

    def read(self, name: str) -> np.ndarray:
        return np.array(self._sets[0][name].numpy())

    def write(self, name: str, array: np.ndarray) -> None:
        self._sets[0][name].update_inplace(np.array(array, order="C", copy=None))

    def run(
        self, session: ort.InferenceSession, feeds: Mapping[str, np.ndarray], fetches: Sequence[str]
    ) -> list[np.ndarray]:
        """Run on the current state and `feeds`. Outputs named `next/<name>` go to the spare buffers."""
        current, spare = self._sets
        # Binding copies an input that is needed on another device, so it must be done afresh.
        binding = session.io_binding()
        for port in session.get_inputs():
            if port.name in current:
                binding.bind_ortvalue_input(port.name, current[port.name])
        for name, array in feeds.items():
            _bind_array(binding, name, array)
        for name in fetches:
            binding.bind_output(name, "cpu")
        for port in session.get_outputs():
            if port.name.startswith(NEXT):
                binding.bind_ortvalue_output(port.name, spare[port.name.removeprefix(NEXT)])
        session.run_with_iobinding(binding)
        outputs = binding.get_outputs_as_ortvaluevector()
        return [np.array(outputs[index].numpy()) for index in range(len(fetches))]

    def advance(self) -> None:
        """Make what the last run wrote the current state."""
        self._sets = self._sets[::-1]


def _bind_array(binding: ort.IOBinding, name: str, array: np.ndarray) -> None:
    if array.dtype == ml_dtypes.bfloat16:  # which ONNX Runtime does not know from NumPy
        binding.bind_input(name, "cpu", 0, onnx.TensorProto.BFLOAT16, array.shape, array.ctypes.data)
    else:
        binding.bind_cpu_input(name, array)
