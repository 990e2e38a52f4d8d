"""A one-layer model as onnxruntime-genai's builder lays it out, made without PyTorch, and its loss in plain ONNX Runtime."""

import json

import numpy as np
import onnx
import onnxruntime as ort

from tests.language.tokenizer import VOCABULARY, write_tokenizer
from tests.support import parse

_GRAPH = """decoder (int64[batch, length] input_ids, int64[batch, total] attention_mask,
    float[batch, 1, past, size] "past_key_values.0.key", float[batch, 1, past, size] "past_key_values.0.value")
    => (float[batch, length, 259] logits, float[batch, 1, total, size] "present.0.key", float[batch, 1, total, size] "present.0.value")
    <int64[1] one = {1}, int64 axis = {1}> {
    counts = ReduceSum <keepdims = 0> (attention_mask, one)
    last = Sub(counts, one)
    seqlens = Cast <to = 6> (last)
    sizes = Shape(attention_mask)
    length = Gather(sizes, axis)
    longest = Cast <to = 6> (length)
    table = Transpose <perm = [1, 0]> (head)
    x = Gather(table, input_ids)
    ["/model/layers.0/attn/qkv_proj/MatMul"] packed = MatMul(x, qkv)
    mixed, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
        (packed, , , "past_key_values.0.key", "past_key_values.0.value", seqlens, longest, cos_cache, sin_cache)
    ["/model/layers.0/attn/o_proj/MatMul"] attended = MatMul(mixed, out)
    normed = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (x, attended, scale)
    ["/lm_head/MatMul"] logits = MatMul(normed, head)
}"""
LONGEST = 128


def model():
    random, proto = np.random.default_rng(0), parse(_GRAPH, 21, com_microsoft=1)
    angles = np.arange(LONGEST)[:, None] * 0.5 ** np.arange(8)
    shapes = {"head": (32, VOCABULARY), "qkv": (32, 64), "out": (32, 32)}
    weights = {name: random.normal(size=shape) / 3 for name, shape in shapes.items()}
    weights |= {"scale": random.uniform(1, 2, 32), "cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(a), name) for name, a in weights.items())
    return proto


def write(folder):
    folder.mkdir()
    onnx.save(model(), folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    config = {"decoder": {"filename": "model.onnx"}, "eos_token_id": 2, "context_length": LONGEST, "type": "llama"}
    (folder / "genai_config.json").write_text(json.dumps({"model": config}))
    write_tokenizer(folder)
    return folder


def logits(path, tokens, **more):
    """For one text, with empty caches, as the file is served."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64), **more}
    caches = {port.name: np.zeros((1, 1, 0, 16), np.float32) for port in session.get_inputs() if "past" in port.name}
    return session.run(["logits"], feeds | caches)[0][0].astype(np.float64)


def surprises(path, tokens, labels):
    """Of each token that counts."""
    scores, labels = logits(path, tokens)[:-1], np.array(labels[1:])
    return (np.logaddexp.reduce(scores, 1) - scores[np.arange(len(labels)), labels])[labels != -100]


def loss(path, texts, labels=None):
    return np.concatenate([surprises(path, *pair) for pair in zip(texts, labels or texts, strict=True)]).mean()
