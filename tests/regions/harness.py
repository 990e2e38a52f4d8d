"""Runs any graph as a step would be run: specialised and fused."""

from functools import partial

import ort_ops
from ort_ops.passes.program import import_model
from ort_ops.runtime import backends
from ort_ops.runtime.cuda_driver import Gpu
from ort_ops.runtime.generated import compiled, definitions
from ort_ops.runtime.step_model import Placement, StepModel
from ort_ops.runtime.variants import Variants
from ort_ops.step.graph import StepGraph
from ort_ops.step.layout import Description
from tests.regions.emulation import compile_for_the_host
from tests.support import run


class Fused:
    def __init__(self, model, device, precision="float32", threads=2):
        source = ort_ops.onnx_io.files.load(model)
        program, backend = import_model(source), "cuda" if device == "cuda" else "cpu"
        description = Description([each.name for each in model.graph.input], [], [], [], [], precision=precision)
        self._placement = Placement(backend, threads, backends.default_providers(backend))
        compilers = {"emulated": lambda: compile_for_the_host, "cuda": lambda: partial(compiled.functions, Gpu(0))}
        generator = (
            definitions.ON_THE_CPU
            if device == "cpu"
            else definitions.Generator(definitions.CUDA_ABILITIES, compilers[device]())
        )
        for name in program.outputs:
            program.builder.release(name)
        step = StepGraph.of(program, program.outputs, description).linked(source)
        self.variants = Variants(StepModel(step, self._placement), [], generator)

    def __call__(self, feeds):
        self.variant, sizes = self.variants.find(feeds)
        if self.variant.session is None:
            self.variant.session = self.variant.open(
                lambda model: model.open_step(self._placement.options(), self._placement.providers)
            )
        return run(self.variant.session, feeds | sizes)

    @property
    def unfused(self):
        """The kinds of node that are left in the latest variant."""
        return {node.op_type for node in self.variant.g.nodes} - {"Constant", "Region", "Reshape"}

    @property
    def regions(self):
        return list(self.variant.fused.regions.values())
