"""Models of text."""

from typing import Any

import torch
import transformers
from torch import nn

from benchmarks.architectures.case import Batch, Case, Logits


class Encoder(nn.Module):
    """BERT at MiniLM's sizes, with mean pooling and two classes."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        config = transformers.BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        self.bert, self.head = transformers.BertModel(config, add_pooling_layer=False), nn.Linear(384, 2)

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        hidden = self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        kept = attention_mask[..., None].to(hidden.dtype)
        return self.head((hidden * kept).sum(1) / kept.sum(1))


class GPT2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))

    def forward(self, input_ids: Any) -> Any:
        return self.model(input_ids=input_ids, use_cache=False).logits


def llama() -> Any:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, vocab_size=32000, num_hidden_layers=8, use_cache=False)
    return Logits(transformers.LlamaForCausalLM(config), "input_ids")


def gemma() -> Any:
    """Heads of 256, a sliding window in most layers, and norms of the queries and keys."""
    sizes = {"hidden_size": 640, "intermediate_size": 2048, "num_attention_heads": 4, "num_key_value_heads": 1}
    shape = {"head_dim": 256, "sliding_window": 128, "num_hidden_layers": 6, "vocab_size": 32000}
    config = transformers.Gemma3TextConfig(**sizes, **shape, use_cache=False)
    return Logits(transformers.Gemma3ForCausalLM(config), "input_ids")


def t5() -> Any:
    config = transformers.T5Config(num_layers=4, dropout_rate=0.0, use_cache=False)
    return Logits(transformers.T5ForConditionalGeneration(config), "input_ids", "decoder_input_ids")


def _sentences(rows: int, length: int) -> Batch:
    lengths = torch.randint(length // 2, length + 1, (rows, 1))
    mask = (torch.arange(length) < lengths).long()
    tokens = torch.randint(1, 30522, (rows, length)) * mask
    return {"input_ids": tokens, "attention_mask": mask, "target": torch.randint(2, (rows,))}


def _text(rows: int, length: int, words: int = 50257) -> Batch:
    tokens = torch.randint(words, (rows, length + 1))
    return {"input_ids": tokens[:, :-1].contiguous(), "target": tokens[:, 1:].contiguous()}


def _translations(rows: int, length: int) -> Batch:
    answer = _text(rows, length * 3 // 4, 32128)
    source = torch.randint(32128, (rows, length))
    return {"input_ids": source, "decoder_input_ids": answer["input_ids"], "target": answer["target"]}


CASES = {
    "encoder": Case(Encoder, _sentences, {"cuda": (32, 128), "cpu": (8, 64)}, free_axes=2),
    "gpt2": Case(GPT2, _text, {"cuda": (8, 512), "cpu": (2, 128)}, free_axes=2),
    "llama": Case(llama, _text, {"cuda": (8, 512, 32000), "cpu": (2, 128, 32000)}, free_axes=2),
    "t5": Case(t5, _translations, {"cuda": (32, 128), "cpu": (4, 64)}, free_axes=2, spells_attention_out=True),
    "gemma": Case(gemma, _text, {"cuda": (8, 512, 32000), "cpu": (1, 256, 32000)}, free_axes=2, is_held_out=True),
}
