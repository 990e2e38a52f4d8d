"""Takes off what serves generation alone: caches, the branch that uses them, and the other files' parts."""

import re

import onnx_ir

from ort_ops.errors import ModelError, some
from ort_ops.passes.model import edits
from ort_ops.passes.model.parts import Part, parts_of
from ort_ops.target import DECODER_PREFIX, MASK, POSITIONS, TOKENS, is_cache

_CACHE_OUTPUT = re.compile(r"present|past_key_values")
_CACHE_ATTRIBUTES = ("sliding_window_cache", "k_quant_type", "v_quant_type", "kv_cache_bit_width")
_CACHE_PORTS = (3, 4, 9, 12, 13, 16)  # of GroupQueryAttention: the past, positions, scales and a chunk's lengths


def is_derived(name: str) -> bool:
    """Whether this input of the model follows from the others, and so is not fed."""
    return is_cache(name) or name in (POSITIONS, "cache_position", "use_cache_branch")


def is_grouped_attention(node: onnx_ir.Node) -> bool:
    return node.op_identifier()[:2] == ("com.microsoft", "GroupQueryAttention")


def without_caches(original: onnx_ir.Model) -> onnx_ir.Model:
    """A copy. Of a cache that something still measures, the input stays, with a length of 0."""
    for value in (*original.graph.outputs, *(each for node in original.graph.all_nodes() for each in node.inputs)):
        if value is not None and value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            raise ModelError(f"The model is not valid: it reads '{value.name}', which nothing makes. Export it again.")
    model, parts = original.clone(), parts_of(original)
    graph = model.graph
    if parts:
        _keep_one_decoder(graph, parts)
    graph.outputs[:] = [value for value in graph.outputs if not _CACHE_OUTPUT.search(str(value.name))]
    for node in [node for node in graph if edits.switches_on_cache(node)]:
        _inline(graph, node, node.attributes["else_branch"].as_graph())
    for node in graph:
        if is_grouped_attention(node):
            for index in (index for index in _CACHE_PORTS if index < len(node.inputs)):
                node.replace_input_with(index, None)
            for name in _CACHE_ATTRIBUTES:
                node.attributes.pop(name, None)
    edits.prune(graph)
    caches = [value for value in graph.inputs if is_cache(value.name)]
    for cache in caches:
        for node in [node for node in cache.consumers() if edits.is_op(node, "Concat") and len(node.inputs) == 2]:
            newest = next((each for each in node.inputs if each is not None and each is not cache), cache)
            node.outputs[0].replace_all_uses_with(newest, replace_graph_outputs=True)
    edits.prune(graph)
    graph.inputs[:] = [value for value in graph.inputs if value.uses() or value.is_initializer()]
    _state_shapes(graph, caches)
    return model


def _keep_one_decoder(graph: onnx_ir.Graph, parts: list[Part]) -> None:
    """The first part, reading the encoder's result. Its tokens become `decoder_input_ids`."""
    values = {str(value.name): value for value in (*graph.inputs, *graph.outputs)}
    decoder = {name: values[name] for name in parts[0].inputs}
    graph.outputs[:] = [values[name] for name in parts[0].outputs]
    encoder = next((part for part in parts if part.is_encoder), None)
    if encoder is None:
        return
    own = {name.removeprefix(encoder.prefix): values[name] for name in encoder.inputs}
    for name, source in (("encoder_hidden_states", values[encoder.outputs[0]]), (f"encoder_{MASK}", own.get(MASK))):
        if name in decoder and source is not None:
            decoder[name].replace_all_uses_with(source)
    for name in decoder.keys() & {TOKENS, MASK}:
        decoder[name].name = DECODER_PREFIX + name
    for name, value in own.items():
        value.name = name
    graph.inputs[:] = [*own.values(), *(value for value in graph.inputs if value not in own.values())]


def _inline(graph: onnx_ir.Graph, switch: onnx_ir.Node, branch: onnx_ir.Graph) -> None:
    nodes, results = list(branch), list(branch.outputs)
    branch.outputs.clear()
    branch.remove(nodes)
    graph.insert_before(switch, nodes)
    for output, result in zip(switch.outputs, results, strict=True):
        if output.uses() or output.is_graph_output():
            edits.hand_over(output, result, f"{output.name}/switched")


def _state_shapes(graph: onnx_ir.Graph, caches: list[onnx_ir.Value]) -> None:
    """With no past, the mask and the positions have the tokens' shape."""
    inputs = {str(value.name): value for value in graph.inputs if not value.is_initializer()}
    prefix = DECODER_PREFIX * (DECODER_PREFIX + TOKENS in inputs)
    tokens = inputs.get(prefix + TOKENS)
    if tokens is None or (tokens.shape is not None and len(tokens.shape) != 2):
        found = some(name for name in inputs if not is_cache(name))
        raise ModelError(
            f"A language model has the input {TOKENS!r}, of shape [batch, length], but this one's inputs are {found}. "
            "Export it with its embedding, or choose another loss."
        )
    sizes = zip(tokens.shape or (None, None), ("batch_size", f"{prefix}sequence_length"), strict=True)
    batch, length = (size if getattr(size, "value", size) not in (None, -1) else usual for size, usual in sizes)
    for name in inputs.keys() & {prefix + TOKENS, prefix + MASK, POSITIONS}:
        inputs[name].shape = onnx_ir.Shape([batch, length])
    for cache in caches:
        own = [] if cache.shape is None else [size if isinstance(size, int) else 0 for size in cache.shape][1:]
        cache.shape = onnx_ir.Shape([batch, *own]) if own else None
