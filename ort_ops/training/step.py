"""Builds the training step, and its counterpart for evaluation."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops.autodiff.engine import Blocked, dependents
from ort_ops.autodiff.gradients import gradients
from ort_ops.errors import GradientError, ModelError
from ort_ops.graph import dtypes, idioms
from ort_ops.graph.builder import Builder
from ort_ops.graph.export import live_nodes, to_model
from ort_ops.graph.operator import INTERNAL_DOMAIN, ValueCheck
from ort_ops.graph.value import Node, Value
from ort_ops.passes import precision, training_mode
from ort_ops.passes.batch_norm import batch_norm
from ort_ops.passes.normalise import Program, normalise
from ort_ops.passes.recognise import recognise
from ort_ops.passes.recognise.tidy import tidy
from ort_ops.passes.recompute import recompute
from ort_ops.passes.shape_sources import read_shapes_early
from ort_ops.passes.splice import release, splice, take_over
from ort_ops.passes.straight_through import straight_through
from ort_ops.passes.variadic import split_variadic
from ort_ops.runtime.state import NEXT
from ort_ops.training import advance, layout, optim, status
from ort_ops.training.layout import STEP, WEIGHT, Description
from ort_ops.training.objective import Objective, Term, group_by_count
from ort_ops.training.options import Options
from ort_ops.training.plan import Plan, some
from ort_ops.training.remedies import remedy


@dataclass(frozen=True)
class Graph:
    """A model that holds no weights: the state and the frozen initializers are among its inputs."""

    proto: onnx.ModelProto

    @property
    def description(self) -> Description:
        return Description.from_metadata({entry.key: entry.value for entry in self.proto.metadata_props})

    def link(self, model: ir.Model, state: Mapping[str, np.ndarray] | None = None) -> ir.Model:
        """The graph with the model's frozen weights as constants, and `state` as its inputs' defaults."""
        linked, batch = ir.serde.deserialize_model(self.proto), self.description.batch
        for value in list(linked.graph.inputs):
            name = str(value.name)
            if state is not None and name in state:
                value.const_value = ir.Tensor(state[name], name=name)
            elif name not in batch and not layout.is_state(name):
                value.const_value = model.graph.initializers[name].const_value
                linked.graph.inputs.remove(value)
            if value.const_value is not None:
                linked.graph.register_initializer(value)
        return linked


def enter_training_mode(plan: Plan, options: Options) -> dict[Value, Value]:
    """Make Dropout and BatchNormalization live. Returns the next value of each running statistic."""
    g, streams = plan.program.builder, count()
    _release_names(g)
    step = g.input(STEP, "int64", [])
    statistics: dict[Value, Value] = {}

    def replace(node: Node) -> Sequence[Value] | None:
        if node.op_type == "Dropout" and not node.domain:
            live = options.dropout
            return training_mode.dropout(node, step, options.seed, next(streams)) if live else _no_dropout(node)
        if node in plan.batch_norms:
            held = [node.input(3), node.input(4)]
            latest = [statistics[each] if each in statistics else idioms.widen(each) for each in held]
            output, *moved = batch_norm(node, *latest)
            statistics.update(zip(held, moved, strict=True))
            return [output]
        return straight_through(node) if plan.adapters else None

    splice(g, replace)
    return statistics


def _no_dropout(node: Node) -> list[Value] | None:
    if node.op_type != "Dropout" or node.domain:
        return None
    return [node.input(0), node.builder.Expand(True, idioms.shape_of(node.input(0)))]


def _live_norm(node: Node, state_names: Collection[str]) -> Sequence[Value] | None:
    is_live = node.op_type == "BatchNormalization" and f"{WEIGHT}{node.input(3).name}" in state_names
    return batch_norm(node, node.input(3), node.input(4))[:1] if is_live else None


def _release_names(g: Builder) -> None:
    """Free the names of a step's inputs and outputs, which the model may use inside."""
    for name in list(g.named):
        if name in ("loss", "status", "means", "counts") or name.startswith((WEIGHT, layout.STATE, NEXT, "output/")):
            release(g, name)


def add_loss(program: Program, options: Options) -> tuple[Objective, list[Term], Value]:
    objective = Objective(program, options.output)
    count_before = len(program.builder.initializers)
    terms = options.loss._terms(objective)
    if added := list(program.builder.initializers)[count_before:]:
        raise ModelError(f"The loss adds the weight {added[0].name!r}, which would not train. Add it to the model.")
    is_double = any(value.dtype == dtypes.DOUBLE for value in program.outputs.values())
    loss = reduce(Value.__add__, (term.mean for term in terms)).astype(dtypes.DOUBLE if is_double else dtypes.FLOAT)
    return objective, terms, loss


def _value_checks(objective: Objective, loss: Value) -> list[ValueCheck]:
    return [*status.node_checks(live_nodes(loss.builder.nodes, [loss])[0]), *objective.checks]


def _as_state(g: Builder, values: Sequence[Value]) -> dict[str, np.ndarray]:
    """Turn initializers into inputs `weight/<name>`. Half types get a float32 master, or updates would round away."""
    initial = {}
    with g.scope() as casts:
        for value in values:
            name, array = f"{WEIGHT}{value.name}", g.initializers.pop(value).numpy()
            initial[name] = array.astype(np.float32, copy=False) if value.dtype in dtypes.HALVES else array
            g.inputs.pop(str(value.name), None)
            value.name = value.known = None
            take_over(value, g.input(name, initial[name].dtype, array.shape).astype(value))
    g.nodes[:0] = casts
    return initial


def _batch_inputs(g: Builder) -> list[str]:
    """Settles the inputs that the caller feeds. An initializer that could be overridden becomes a constant."""
    for name in [name for name, value in g.inputs.items() if value in g.initializers]:
        del g.inputs[name]
    return [name for name in g.inputs if not layout.is_state(name)]


def _dropout_switches(model: ir.Model) -> list[str]:
    def is_switch(value: ir.Value) -> bool:
        uses = value.uses()
        return bool(uses) and all(n.op_type == "Dropout" and i == 2 and n.graph is model.graph for n, i in uses)

    return [str(value.name) for value in model.graph.inputs if is_switch(value) and not value.is_initializer()]


def _finish(program: Program, outputs: Mapping[str, Value], description: Description, portable: bool = False) -> Graph:
    g = program.builder
    for name in description.unused:
        del g.inputs[name]
    split_variadic(g)
    g.metadata.update(description.to_metadata())
    model = to_model(g, outputs, bare_domain=None if portable else INTERNAL_DOMAIN)
    for name, value in list(model.graph.initializers.items()):
        if name in program.source.graph.initializers:
            tensor = model.graph.initializers.pop(name).const_value
            assert tensor is not None
            value.type, value.shape, value.const_value = (
                ir.TensorType(tensor.dtype),
                ir.Shape(tensor.shape.numpy()),
                None,
            )
            model.graph.inputs.append(value)
    model.ir_version = max(model.ir_version, program.source.ir_version)
    return Graph(ir.serde.serialize_model(model))


def differentiate(plan: Plan, loss: Value, seed: Value | None = None) -> dict[str, Value]:
    """The gradient of each chosen weight that the loss depends on."""
    try:
        found = gradients(loss, [entry.value for entry in plan.trained], seed)
    except Blocked as error:
        if plan.adapters or not any("quantised activation" in problem for problem in error.problems):
            raise
        raise GradientError(
            f"The model rounds its activations to integers, which no gradient crosses. {remedy(plan.model)}"
        ) from error
    return {entry.name: each for entry, each in zip(plan.trained, found, strict=True) if each is not None}


def _part(plan: Plan, term: Term, loss_scale: Value | None) -> optim.Part:
    found = differentiate(plan, term.mean, None if loss_scale is None else loss_scale.astype(term.mean))
    return optim.Part({name: idioms.widen(each) for name, each in found.items()}, term.count)


def _passes_float16(plan: Plan, loss: Value) -> bool:
    """Whether the model's own types put a gradient into float16."""
    nodes = live_nodes(loss.builder.nodes, [loss])[0]
    active = dependents(nodes, [entry.value for entry in plan.trained])
    read = (value for node in nodes for value in node.reads if value is not None)
    return any(value.dtype == dtypes.DataType.FLOAT16 and value in active for value in read)


def require_weights(plan: Plan) -> None:
    if not plan.trained:
        has_weights = any(entry.why_constant is None for entry in plan.initializers)
        advice = "Check `trainable` and `frozen`." if has_weights else remedy(plan.model)
        raise ModelError(f"Nothing is left to train. {advice} `ort-ops check MODEL` lists the weights.")


def explain_idle_weights(plan: Plan, reached: Collection[str], forward: Collection[Value | None]) -> None:
    idle = [entry for entry in plan.trained if entry.name not in reached]
    if not reached:
        raise ModelError(f"The loss does not depend on {some(e.name for e in idle)}. Check `output` and `trainable`.")
    if cut_off := [entry.name for entry in idle if entry.value in forward]:
        warnings.warn(
            f"No gradient reaches {some(cut_off)}, which will not train: it stops at a step such as Round or ArgMax.",
            stacklevel=5,
        )


def build_step(plan: Plan, options: Options, portable: bool = False) -> tuple[Graph, dict[str, np.ndarray]]:
    """The step and its initial state. This uses up the plan's program.

    Only a `portable` step carries the functions with which it runs without our kernels.
    """
    program, g, chain = plan.program, plan.program.builder, options.optimizer
    statistics = enter_training_mode(plan, options)
    require_weights(plan)
    objective, terms, loss = add_loss(program, options)
    # Accumulation weighs each batch by its count, so terms with unlike counts need gradients of their own.
    groups = group_by_count(terms) if chain.batches_per_update > 1 else [Term(loss, g.constant(1, dtypes.DOUBLE))]
    results = [loss, *(each for term in groups for each in (term.mean, term.count)), *statistics.values()]
    forward = live_nodes(g.nodes, [loss])[1]
    checks = _value_checks(objective, loss)
    for value in (*(entry.value for entry in plan.trained), *statistics):
        value.known = None  # no pattern may take a weight for a constant
    recognise(g, results)
    precision.narrow(g, results, options.precision)
    forward_nodes = set(g.nodes)
    scaling = advance.loss_scaling(g) if options.precision == "float16" or _passes_float16(plan, loss) else {}
    parts = [_part(plan, term, g.inputs.get(layout.LOSS_SCALE)) for term in groups]
    found = optim.summed([part.gradients for part in parts])
    explain_idle_weights(plan, found, forward)
    backward = [*found.values(), *(each for part in parts for each in part.gradients.values())]
    tidy(g, [*results, *backward, *(each for check in checks for each in check.vectors)])

    # A layer that the loss does not read keeps its statistics.
    followed = [node.input(index) for node in plan.batch_norms if node.output in forward for index in (3, 4)]
    moved = {f"{WEIGHT}{value.name}": statistics[value] for value in followed}
    trained = [entry.value for entry in plan.trained if entry.name in found]
    initial = _as_state(g, [*trained, *dict.fromkeys(followed)])
    optimiser_state = chain.initial_state({name: initial[WEIGHT + name] for name in found}, parts)
    for name, array in optimiser_state.items():
        g.input(name, array.dtype, array.shape)
    initial |= {STEP: np.array(0, np.int64), **optimiser_state, **scaling}
    state = {name: g.inputs[name] for name in initial}

    unused = _dropout_switches(plan.model)
    batch = [name for name in _batch_inputs(g) if name not in unused]
    names = {entry.name: entry.names for entry in plan.initializers}
    verdict, messages, after = advance.advance(state, batch, checks, loss, found, parts, names, moved, chain)
    outputs = {"loss": loss, "status": verdict, **{NEXT + name: after.get(name, state[name]) for name in state}}

    read_shapes_early(g, list(outputs.values()))
    if options.recompute:
        recompute(g, forward_nodes, backward, list(outputs.values()))
    if options.precision != "float32":
        precision.allow_tf32(g)
    description = Description(
        batch,
        unused,
        objective.targets,
        list(found),
        messages,
        chain.batches_per_update,
        options.precision,
        chain.ends_at_zero,
    )
    return _finish(program, outputs, description, portable), initial


def build_evaluation(
    model: ir.Model, options: Options, state_names: Collection[str], live_norms: bool = False
) -> Graph:
    """The loss in inference mode, on the step's weights. `live_norms` leaves BatchNormalization as the step has it.

    `means` and `counts` hold an entry for each term of the loss, and `output/<i>` is what target i is compared with.
    """
    program = normalise(model)
    g = program.builder
    _release_names(g)
    splice(g, _no_dropout)
    if live_norms:
        splice(g, lambda node: _live_norm(node, state_names))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # building the step gave them already
        objective, terms, loss = add_loss(program, options)
    checks = _value_checks(objective, loss)
    outputs = {
        "status": status.combine(g, checks),
        "means": g.Concat(*(term.mean.reshape(1) for term in terms), axis=0),
        "counts": g.Concat(*(term.count.reshape(1) for term in terms), axis=0),
        **{f"output/{index}": g.Identity(idioms.widen(value)) for index, value in enumerate(objective.outputs)},
    }
    _as_state(g, [value for value in g.initializers if f"{WEIGHT}{value.name}" in state_names])
    unused = _dropout_switches(model)
    batch = [name for name in _batch_inputs(g) if name not in unused]
    return _finish(program, outputs, Description(batch, unused, objective.targets, [], [c.message for c in checks]))
