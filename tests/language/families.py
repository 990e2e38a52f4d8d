"""Tiny seeded models of each family, and the files that onnxruntime-genai's builder and Optimum make of them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from models.language.builder import build
from tests.language.tokenizer import VOCABULARY, write_tokenizer

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GEMMA = {"head_dim": 32, "sliding_window": 5, "query_pre_attn_scalar": 32}
_LONG_ROPE = {
    "rope_type": "longrope",
    "factor": 4.0,
    "short_factor": [1.0] * 8,
    "long_factor": [3.0] * 8,
    "rope_theta": 1e4,
}
# The class in transformers, and what sets each apart.
FAMILIES = {
    "llama": ("Llama", {"tie_word_embeddings": True}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {"head_dim": 32}),
    "gemma": ("Gemma", {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1}),
    "gemma2": ("Gemma2", {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("Gemma3", {**_GEMMA, "num_hidden_layers": 6}),
    "phi2": ("Phi", {"num_key_value_heads": 4, "num_attention_heads": 4, "hidden_size": 128, "layer_norm_eps": 1e-6}),
    "phi3": ("Phi3", {"original_max_position_embeddings": 256}),
    "phi3-long": ("Phi3", {"original_max_position_embeddings": 64, "rope_parameters": _LONG_ROPE}),
}


def torch_model(family):
    import torch
    import transformers

    torch.manual_seed(0)
    if family == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
        config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, eos_token_id=2, **sizes)
        model = transformers.T5ForConditionalGeneration(config)
    else:
        name, own = FAMILIES[family]
        config = getattr(transformers, "Gemma3TextConfig" if name == "Gemma3" else f"{name}Config")(**_SIZES | own)
        model = getattr(transformers, f"{name}ForCausalLM")(config)
        model.set_attn_implementation("eager")  # the others ignore a soft cap
    with torch.no_grad():  # fresh norms and biases are all alike, and would hide a mix-up
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * (0.08 if weight.ndim == 2 else 0.2))
    return model.eval()


def _saved(family, root):
    if not (folder := root / f"{family}-torch").exists():
        torch_model(family).save_pretrained(folder)
        write_tokenizer(folder)
    return folder


def built(family, precision, provider, root, options=()):
    """The folder that the builder writes."""
    pytest.importorskip("onnxruntime_genai")
    if not (folder := root / "-".join([family, precision, provider, *options])).exists():
        build(_saved(family, root), folder, precision, provider, options, _as_the_builder_expects)
    return folder


def _as_the_builder_expects(config):
    """It reads some settings where an older transformers had them."""
    rope = config.rope_parameters
    if "sliding_attention" in rope:
        config.rope_local_base_freq, config.rope_parameters = (
            rope["sliding_attention"]["rope_theta"],
            rope["full_attention"],
        )
    rope["type"] = rope.get("rope_type")


def run_with_optimum(script, *arguments):
    """Optimum needs an older transformers than the other tests, so it has a folder and a process of its own."""
    if not (packages := os.environ.get("ORT_OPS_OPTIMUM")):
        pytest.skip("ORT_OPS_OPTIMUM names no folder with optimum-onnx")
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": packages}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def exported(family, root):
    """The folder that Optimum writes."""
    if not (folder := root / f"{family}-optimum").exists():
        task = "text2text-generation-with-past" if family == "t5" else "text-generation-with-past"
        run_with_optimum("optimum_tool.py", "export", _saved(family, root), folder, task)
        write_tokenizer(folder)
    return folder
