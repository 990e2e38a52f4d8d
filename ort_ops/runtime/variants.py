"""A step as it runs: specialised for the batches that come. Nearly always one variant serves them all."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ort_ops import collector
from ort_ops.errors import InputError
from ort_ops.ir import Graph, Value
from ort_ops.ir.inspection import run_passes
from ort_ops.ir.redundancy import eliminate_common_subexpressions, remove_identities
from ort_ops.passes.schedule import fixed_values, in_place
from ort_ops.passes.specialise import lookups, size_inputs, weighted_lookups
from ort_ops.passes.specialise.exact_sizes import BatchSizes, Shapes, infer_exact_sizes
from ort_ops.passes.specialise.host_values import Recipe
from ort_ops.regions import elements, primitives
from ort_ops.regions.fusion import Fused, fuse_regions
from ort_ops.runtime.generated.definitions import Definitions, Generator, define, defined
from ort_ops.runtime.session import Session
from ort_ops.runtime.step_model import StepModel

LOG = logging.getLogger("ort_ops")
_MOST_VARIANTS, _MOST_SHAPES = 16, 512


@dataclass(eq=False)
class Variant:
    model: StepModel
    batch: BatchSizes | None = None  # None for the step as it is stored, which takes any
    generator: Generator | None = None
    fused: Fused = field(default_factory=Fused)
    definitions: Definitions = field(default_factory=dict)
    recipes: dict[str, Recipe] = field(default_factory=dict)  # for the inputs that follow from the batch's shapes
    session: Session | None = None
    binding: Any = None  # the state's own
    obstacle: str | None = None  # why it runs without CUDA graphs

    @property
    def g(self) -> Graph:
        return self.model.builder

    def feeds(self, shapes: Shapes) -> dict[str, np.ndarray] | None:
        """None if it does not serve this batch."""
        if self.batch is None:
            return {}
        evaluate = self.batch.evaluator(shapes)
        return None if evaluate is None else {name: recipe.array(evaluate) for name, recipe in self.recipes.items()}

    def open(self, opener: Callable[[StepModel], Session]) -> Session:
        with defined(self.definitions, self.model.placement.backend):
            return opener(self.model)


def _merge(g: Graph) -> None:
    """Other nodes that repeat one another were put there by `recompute`."""
    cheap = ("ReduceMean", "SortIndices")
    eliminate_common_subexpressions(g, lambda node: node.op_type in cheap or elements.can_be_fused(node))


def _sizes(variant: Variant) -> None:
    assert variant.batch is not None
    infer_exact_sizes(variant.g, variant.batch)


def _lookups(variant: Variant) -> None:
    lookups.simplify_lookups(variant.g)
    if variant.model.placement.backend == "cpu":
        weighted_lookups.multiply_instead(variant.g)


def _spell_out(variant: Variant) -> None:
    if variant.generator is not None:
        primitives.spell_out(variant.g, _merge, is_mixed=variant.model.precision.endswith("16"))


def _without_identities(variant: Variant) -> None:
    variant.model.outputs.update(remove_identities(variant.g, variant.model.outputs))


def _fuse(variant: Variant) -> None:
    if (generator := variant.generator) is not None:
        g, narrows = variant.g, variant.model.precision == "bfloat16"
        varying = fixed_values.varying(g, g.nodes)
        settled: Collection[Value] = in_place.read_across_updates(g.nodes)
        variant.fused = fuse_regions(g, generator.abilities, varying, settled, narrows)
        variant.definitions = define(g, variant.fused.regions, generator)


def _feed(variant: Variant) -> None:
    variant.recipes = size_inputs.feed_sizes(variant.g)


SPECIALISING_PASSES: Mapping[str, Callable[[Variant], object]] = {
    "exact-sizes": _sizes,
    "lookups": _lookups,
    "primitives": _spell_out,
    "size-inputs": lambda variant: size_inputs.detach_shape_arithmetic(variant.g),
    "merge": lambda variant: _merge(variant.g),
    "identities": _without_identities,
    "regions": _fuse,
    "feed-sizes": _feed,
}


class Variants:
    """Without a generator nothing is fused. `overwritten` names the state that steps write in place."""

    def __init__(self, model: StepModel, overwritten: Collection[str], generator: Generator | None) -> None:
        self.stored, self.made = Variant(model), list[Variant]()
        self._overwritten, self._generator = set(overwritten), generator
        self._by_shapes: OrderedDict[tuple, tuple[Variant, dict[str, np.ndarray]]] = OrderedDict()

    def find(self, batch: Mapping[str, np.ndarray]) -> tuple[Variant, dict[str, np.ndarray]]:
        """The variant for a batch, and its further inputs."""
        key = tuple((name, array.shape) for name, array in batch.items())
        if key not in self._by_shapes:
            self._by_shapes[key] = self._choose(dict(key))
            if len(self._by_shapes) > _MOST_SHAPES:
                self._by_shapes.popitem(last=False)
        return self._by_shapes[key]

    def _choose(self, shapes: Shapes) -> tuple[Variant, dict[str, np.ndarray]]:
        for variant in self.made:
            if (feeds := variant.feeds(shapes)) is not None:
                return variant, feeds
        variant = self._specialise(shapes) if self.stored.model.placement.has_own_kernels else self.stored
        return variant, variant.feeds(shapes) or {}

    @collector.paused()
    def _specialise(self, shapes: Shapes) -> Variant:
        if len(self.made) == _MOST_VARIANTS:
            return self._unspecialised(shapes, f"the model's work has depended on them in {_MOST_VARIANTS} ways")
        model = self.stored.model.copy()
        try:
            variant = Variant(model, BatchSizes.of(model.builder, shapes), self._generator)
            run_passes(SPECIALISING_PASSES, variant, variant.g)
        except InputError as error:  # running the stored step will say what is wrong with the batch
            return self._unspecialised(shapes, str(error))
        if model.in_place(self._overwritten) != self._overwritten:
            return self._unspecialised(shapes, "an update could overtake a reader of the old value")
        self.made.append(variant)
        return variant

    def _unspecialised(self, shapes: Shapes, reason: str) -> Variant:
        LOG.info("Batches of the shapes %s run unfused: %s.", shapes, reason.rstrip("."))
        return self.stored
