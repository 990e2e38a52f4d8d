"""One contender of the language-model benchmark, in a process of its own. It speaks as those of step_workers do."""

import importlib
import json
import sys
import time
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.step_workers import BATCHES, RATE, Contender, figures, resident_bytes, wait_for_turn

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ROWS, LENGTHS = 16, 4, {"cuda": 2048, "cpu": 128}
# The sizes of Llama 3.2 1B.
_LLAMA = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
# For each of our contenders: the builder's precision by device, and the Trainer's options.
OURS: dict[str, tuple[dict[str, str], dict[str, Any]]] = {
    "ours": ({"cuda": "fp16", "cpu": "fp32"}, {}),
    "ours, 4 bits": ({"cuda": "int4", "cpu": "int4"}, {}),
    "ours, 4 bits, recomputing": ({"cuda": "int4"}, {"recompute": True}),
}


def _batches(folder: Path, device: str) -> np.ndarray:
    vocabulary = json.loads((folder / "torch/config.json").read_text())["vocab_size"]
    return np.random.default_rng(0).integers(vocabulary, size=(BATCHES, ROWS, LENGTHS[device]))


def save(folder: Path, device: str) -> None:
    """The model as transformers saves it, and the adapters that all contenders start from."""
    import peft
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    if device == "cuda":
        with torch.device(device):
            config = transformers.LlamaConfig(**_LLAMA)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        unused = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))  # the builder wants one
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=unused)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL_LM, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL_LM)
    model.save_pretrained(folder / "torch")
    tokenizer.save_pretrained(folder / "torch")
    peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear")).save_pretrained(folder / "peft")


def ours(who: str, folder: Path, device: str, threads: int) -> Contender:
    import ort_ops

    (files, options), batches = OURS[who], cycle(_batches(folder, device))
    options = {**options, "precision": "bfloat16" if device == "cuda" else "float32", "lr": RATE}
    started, lora = time.perf_counter(), ort_ops.LoRA.from_peft(folder / "peft")
    trainer: Any = ort_ops.Trainer(
        folder / files[device], device, threads=threads, loss="next_token", lora=lora, **options
    )
    contender = Contender(lambda: trainer.step({"input_ids": next(batches)})).warm_up(started)
    contender.tensor_bytes = trainer._stepper.state.size if device == "cuda" else 0
    return contender


def pytorch(who: str, folder: Path, device: str, threads: int) -> Contender:
    import peft
    import torch
    import transformers

    torch.set_num_threads(threads)
    if who == "liger":
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
    started, on_gpu, batches = time.perf_counter(), device == "cuda", cycle(torch.tensor(_batches(folder, device)))
    dtype = torch.bfloat16 if on_gpu else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "torch", dtype=dtype).to(device)
    model = peft.PeftModel.from_pretrained(base, folder / "peft", is_trainable=True).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], RATE, fused=True)

    def loss_of(tokens: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    forward = torch.compile(loss_of) if who == "compiled" else loss_of

    def step() -> Any:
        optimizer.zero_grad()
        loss = forward(next(batches).to(device, non_blocking=True))
        loss.backward()
        optimizer.step()
        return loss.detach()

    contender = Contender(step).warm_up(started)
    if on_gpu:
        contender.tensor_bytes = torch.cuda.max_memory_allocated()
        torch.cuda.empty_cache()
    return contender


def main(who: str, path: str, device: str, threads: str) -> None:
    """`who` is save, one of the builder's precisions, or a contender."""
    folder = Path(path)
    if who == "save":
        return save(folder, device)
    if who in ("fp32", "fp16", "int4"):
        from models.language.builder import build

        build(folder / "torch", folder / who, who, device)
        return None
    for name in ["ort_ops"] if who in OURS else ["peft", "transformers.models.llama.modeling_llama"]:
        importlib.import_module(name)
    imported = resident_bytes("VmRSS")
    prepares_early = device == "cuda" and who not in ("eager", "liger")  # a GPU has no room for all
    if not prepares_early:
        wait_for_turn()
    contender = (ours if who in OURS else pytorch)(who, folder, device, int(threads))
    if prepares_early:
        wait_for_turn()
    print("@" + json.dumps(figures(contender, imported)), flush=True)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
