"""all-MiniLM-L6-v2, downloaded as ONNX and fine-tuned to tell positive words from negative ones."""

from functools import cache
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

import ort_ops
from models.task import Arrays, Task
from models.vader import sentiment_words

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TOKENS = 8
ADAPTERS = ort_ops.LoRA(["*.query.*", "*.value.*"], rank=8, alpha=16)


@cache
def download(name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(REPOSITORY, name)


def encoded(held_out: bool) -> Arrays:
    from tokenizers import Tokenizer

    texts, labels = sentiment_words(held_out)
    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    rows = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([row.ids for row in rows]),
        "attention_mask": np.array([row.attention_mask for row in rows]),
        "token_type_ids": np.array([row.type_ids for row in rows]),
        "target": (np.array(labels) == "positive").astype(np.int64),
    }


def classifier(encoder: Any, train: Arrays, test: Arrays, lora: bool) -> Task:
    """Any BERT encoder with a head on its mean token, trained in full or through adapters."""

    def frozen_encoder() -> float:
        session = ort_ops.session(encoder)

        def embed(data: Arrays) -> np.ndarray:
            tokens = session.run(None, {port.name: data[port.name] for port in session.get_inputs()})[0]
            return (tokens * data["attention_mask"][..., None]).sum(1) / data["attention_mask"].sum(1, keepdims=True)

        peer = LogisticRegression(max_iter=1000).fit(embed(train), train["target"])
        return float(peer.score(embed(test), test["target"]))

    options = {"loss": "cross_entropy", **({"lr": 1e-3, "lora": ADAPTERS} if lora else {"lr": 3e-5})}
    baselines = {"LogisticRegression on the frozen encoder": frozen_encoder}
    return Task(ort_ops.add_head(encoder, 2), train, test, options, 1, baselines=baselines)


def task(lora: bool = False) -> Task:
    return classifier(download("onnx/model.onnx"), encoded(held_out=False), encoded(held_out=True), lora)
