"""Readies a model for training, and decides which parts of it train."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import onnx_ir

from ort_ops.autodiff.engine import dependents
from ort_ops.errors import Error, ModelError, some
from ort_ops.ir import Node, Value, all_nodes, dtypes
from ort_ops.onnx_io import files, writing
from ort_ops.onnx_io.base import Base
from ort_ops.onnx_io.folders import Folder
from ort_ops.passes import globs
from ort_ops.passes.adapt import Adaptation, adapt, batch_axis, streams
from ort_ops.passes.language import caches, halves
from ort_ops.passes.model import lora, parts, sharing
from ort_ops.passes.model.head import HEAD_MARK
from ort_ops.passes.model.weights import Initializer, survey
from ort_ops.passes.program import Program
from ort_ops.step.loading import load_for_training
from ort_ops.step.options import Options
from ort_ops.step.remedies import remedy
from ort_ops.target import TOKENS, is_cache


@dataclass
class Plan:
    model: onnx_ir.Model  # what an export starts from: in inference mode, with any adapters, splits and ties
    program: Program
    adapters: list[lora.Adapter]
    initializers: list[Initializer]
    trained: list[Initializer] = field(default_factory=list)
    batch_norms: list[Node] = field(default_factory=list)  # those that use the batch's statistics
    warnings: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # the files that the model was read from
    adaptation: Adaptation = field(default_factory=Adaptation)  # from `model` to `program`
    batch_obstacle: str | None = None  # why a model that takes one row still does
    base: Base | None = None
    folder: Folder | None = None  # that the model was given as

    def warn(self) -> None:
        for warning in self.warnings:
            warnings.warn(warning, stacklevel=3)


def make_plan(source: files.ModelSource, options: Options, is_for_trainer: bool = False) -> Plan:
    """Only a Trainer can pack a language model's examples before each step."""
    model, base, folder = load_for_training(source, inline=options.lora is not None)
    reads_tokens = options.loss._reads_tokens
    adapters = (
        lora.add_adapters(model, options.lora, options.seed, reads_tokens)
        if isinstance(options.lora, lora.LoRA)
        else []
    )
    if adapters is None:
        raise ModelError(f"`lora` needs a MatMul, Gemm or Conv with stored weights, and there is none. {remedy(model)}")
    has_caches = any(is_cache(value.name) for value in model.graph.inputs)
    adaptation = Adaptation(options.qat)
    if reads_tokens or parts.parts_of(model) or (folder and has_caches):
        adaptation = _for_language(model, options, reads_tokens and is_for_trainer)
    plan = _surveyed(model, adapters, adaptation)
    if _mend_sharing(plan, options):
        plan = _surveyed(model, adapters, adaptation)
    _choose(plan, options)
    if not adaptation.language and _trains_through_grouped_attention(plan):
        plan = _surveyed(model, adapters, _for_language(model, options, False))
        _choose(plan, options)
    plan.warnings, plan.base, plan.folder = list(_warnings(plan, options)), base, folder
    plan.sources = writing.files_of(source, model) if base is None else list(base.paths)
    if plan.adaptation.language:
        return plan
    program, carry = plan.program, options.carry or {}
    if carry:
        streams.check_names(program, carry)
        return _batched(plan, options, streams.holds_one_recording(program, carry))
    read = [program.builder.named[options.output]] if options.output in program.builder.named else []
    try:
        return _batched(plan, options, True) if batch_axis.takes_one_row(program, read) else plan
    except ModelError as error:
        return replace(plan, batch_obstacle=str(error))


def _for_language(model: onnx_ir.Model, options: Options, is_packed: bool) -> Adaptation:
    if options.carry:
        raise ModelError("A language model trains on whole texts, without its caches. Leave out `carry`.")
    own = halves.half_type(model) if options.precision in ("float32", "tf32") else None
    precision = options.precision if own is None else dtypes.show(own)
    return Adaptation(options.qat, language="packed" if is_packed else "masked", precision=precision)


def _has_grouped_attention(model: onnx_ir.Model) -> bool:
    return any(map(caches.is_grouped_attention, model.graph)) and any(v.name == TOKENS for v in model.graph.inputs)


def _trains_through_grouped_attention(plan: Plan) -> bool:
    """Where only later layers train, programs feed the caches themselves."""
    if not _has_grouped_attention(plan.model):
        return False
    nodes = plan.program.builder.nodes
    active = dependents(nodes, [entry.value for entry in plan.trained])
    return any(node.op_type == "GroupQueryAttention" and node.output in active for node in nodes)


def plan_with_batch_axis(model: onnx_ir.Model, adapters: list[lora.Adapter], options: Options) -> Plan:
    """For a plan's model, once the data has shown that its inputs are single examples."""
    return _batched(_surveyed(model, adapters, Adaptation(options.qat)), options, True)


def _batched(plan: Plan, options: Options, adds_axis: bool) -> Plan:
    program = plan.program
    if adds_axis:
        try:
            batch_axis.check_row_by_row(plan.program, program := batch_axis.with_batch_axis(plan.program))
        except Error as error:
            raise ModelError(f"The model cannot be made to take batches: {str(error).rstrip('.')[:400]}.") from None
    carry, window = dict(options.carry or {}), options.window or 0
    program = streams.unrolled(program, carry, window) if carry else program
    # Layers keep their names, but the new nodes between them would hide what each weight is for.
    entries = {entry.name: entry for entry in plan.initializers}
    found = [replace(entries[e.name], value=e.value) if e.name in entries else e for e in survey(program.builder)]
    adaptation = Adaptation(options.qat, adds_axis, carry, window)
    plan = replace(plan, program=program, initializers=found, adaptation=adaptation)
    _choose(plan, options)
    return plan


def _surveyed(model: onnx_ir.Model, adapters: list[lora.Adapter], adaptation: Adaptation) -> Plan:
    found: list[Initializer] = []
    program = adapt(model, adaptation, lambda program: found.extend(survey(program.builder, model)))
    return Plan(model, program, adapters, found, adaptation=adaptation)


def _weights(plan: Plan) -> list[Initializer]:
    return [entry for entry in plan.initializers if entry.why_constant is None]


def _mend_sharing(plan: Plan, options: Options) -> bool:
    """Split and tie as asked, and say whether the model changed."""
    merged: list[Initializer] = []
    if options.split is True:
        merged = sharing.merged(_weights(plan), plan.model)
    elif options.split:
        shared = {entry: entry.names for entry in _weights(plan) if len(entry.uses) > 1}
        merged = globs.select(options.split, shared, "split", "shared weight")
    twins = (
        sharing.untied(_weights(plan)) if options.tie is True else sharing.named_twins(plan.model, options.tie or ())
    )
    if not merged and not twins:
        return False
    sharing.split(plan.model, [entry.name for entry in merged])
    sharing.tie(plan.model, twins)
    return True


def _unviewed(value: Value | None) -> Value | None:
    while value is not None and value.producer is not None and value.producer.traits.rearranges:
        value = value.producer.input(0)
    return value


def _choose(plan: Plan, options: Options) -> None:
    # A pattern never catches a constant; only its exact name does.
    exact = {*(options.trainable or ()), *(options.frozen or ())}
    names = {
        entry: entry.names if entry.why_constant is None else [entry.name]
        for entry in plan.initializers
        if entry.why_constant is None or entry.name in exact
    }
    if plan.adapters:
        new = {name for adapter in plan.adapters for name in adapter.weights}
        chosen = {entry for entry in names if entry.name in new or HEAD_MARK in entry.tensor.metadata_props}
    else:
        chosen = set(_weights(plan)) if options.trainable is None else set()
    for pattern in options.trainable or ():
        found = globs.select(pattern, names, "trainable", "weight")
        chosen.update(entry for entry in found if entry.why_constant is None or entry.name == pattern)

    g = plan.program.builder
    norms = [node for node in g.nodes if node.is_a("BatchNormalization")]
    freezable: dict[Initializer | Node, list[str]] = {entry: entry.names for entry in plan.initializers}
    for node in norms:
        statistics = [str(node.input(index).name) for index in (3, 4)]
        freezable[node] = [*globs.node_names(node.name, node.op_type, node.metadata), *statistics]
    frozen = set(globs.select(options.frozen, freezable, "frozen", "weight"))
    plan.trained = [entry for entry in plan.initializers if entry in chosen and entry not in frozen]

    def uses_the_batch(node: Node) -> bool:
        if options.batch_norm == "frozen" or not all(node.input(index) in g.initializers for index in (3, 4)):
            return False
        if options.batch_norm == "train":
            return True
        own = [entry for entry in _weights(plan) if entry.value in map(_unviewed, node.inputs[1:3])]
        whole_model_trains = options.trainable is None and not plan.adapters
        return node not in frozen and (any(entry in plan.trained for entry in own) if own else whole_model_trains)

    plan.batch_norms = list(filter(uses_the_batch, norms))
    statistics_in_use = {node.input(index) for node in plan.batch_norms for index in (3, 4)}
    for entry in plan.trained:
        if entry.value in statistics_in_use:
            raise ModelError(f"{entry.name!r} holds running statistics, which cannot train too. Leave it out.")


def _warnings(plan: Plan, options: Options) -> Iterable[str]:
    if options.split is None and (merged := sharing.merged(plan.trained, plan.model)):
        yield (
            f"The exporter seems to have merged weights that were merely equal: {some(each.name for each in merged)}. "
            "Each now serves several nodes. Pass split=True (--split) to train them apart, or split=False (--no-split) "
            "if they are meant to be shared."
        )
    trained = {entry.name for entry in plan.trained}
    is_quantised = any(node.op_type == "MatMulNBits" for node in plan.model.graph)
    if plan.adaptation.language and is_quantised and not plan.adapters and options.trainable is None:
        yield f"Quantised matrices do not train, so only {some(sorted(trained), 2)} will. Pass lora='*' (--lora '*')."
    if options.tie is None:
        for twins in sharing.untied(_weights(plan)):
            if trained & {twins.kept, twins.copy}:
                yield (
                    f"{twins.copy!r} repeats {twins.kept!r}, so the exporter seems to have untied them. Pass tie=True "
                    "(--tie) to train them as one, or tie=False (--no-tie) to train them apart."
                )
    kinds = ["Dropout"] * options.dropout + ["BatchNormalization"] * (options.batch_norm != "frozen")
    bodies = [body for node in plan.program.builder.nodes for body in node.bodies.values()]
    if nested := [str(node) for body in bodies for node in all_nodes(body.nodes) if node.op_type in kinds]:
        yield f"Inside If, Loop or Scan, these stay in inference mode: {', '.join(nested)}."
