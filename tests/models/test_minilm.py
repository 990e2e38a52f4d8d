"""BERT encoders against PyTorch, and the guide. The pretrained model is downloaded."""

import io
import re
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import ort_ops
from models import minilm
from models.__main__ import plain_predictions

GUIDE = Path(__file__).parents[2] / "docs" / "fine-tuning.md"


@pytest.fixture(scope="module")
def downloaded():
    for package in ("huggingface_hub", "tokenizers", "vaderSentiment"):
        pytest.importorskip(package)
    try:
        return [minilm.download(name) for name in ("tokenizer.json", "onnx/model.onnx")]
    except OSError as error:
        pytest.skip(f"cannot download {minilm.REPOSITORY}: {error}")


def assert_follows_pytorch(task, backend, steps, encoder=None):
    pytorch = pytest.importorskip("models.pytorch")
    trainer = ort_ops.Trainer(task.model, backend, **task.options)
    twin = pytorch.minilm(task, trainer.weights(), encoder)
    losses = [float(trainer.step(batch)) for batch in islice(task.batches(0), steps)]
    np.testing.assert_allclose(losses, twin.train(task, steps), atol=1e-4)
    np.testing.assert_allclose(plain_predictions(trainer, task), twin.predict(task.test_inputs), atol=1e-3)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_pretrained_minilm_follows_pytorch(lora, device_backend, downloaded):
    pytest.importorskip("transformers")
    task = minilm.task(lora)
    task.batch_size, task.test = 8, {name: array[:16] for name, array in task.test.items()}
    assert_follows_pytorch(task, device_backend, steps=5)


def seeded_bert(**sizes):
    """A BERT encoder with random weights, and its export."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    bert = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False).eval()
    with torch.no_grad():
        for weight in bert.parameters():
            weight += torch.randn_like(weight) * 0.02  # or the exporter would merge the equal ones

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = bert

        def forward(self, *inputs):
            return self.bert(**dict(zip(names, inputs, strict=True))).last_hidden_state

    names, ones = ["input_ids", "attention_mask", "token_type_ids"], torch.ones(2, 3, dtype=torch.int64)
    axes = {name: {0: "batch", 1: "tokens"} for name in names}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example, file = (ones, ones.tril(), ones * 0), io.BytesIO()
        torch.onnx.export(Positional().eval(), example, file, input_names=names, dynamic_axes=axes, dynamo=False)
    return bert, file.getvalue()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_small_bert_follows_pytorch_for_fifty_steps(lora, device_backend):
    bert, encoder = seeded_bert(
        vocab_size=40, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
    )
    random = np.random.RandomState(0)
    ids, lengths = random.randint(1, 40, (1600, 6)), random.randint(2, 7, (1600, 1))
    mask = (np.arange(6) < lengths).astype(np.int64)
    data = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0, "target": ids[:, 0] % 2}
    task = minilm.classifier(encoder, data, data, lora)
    task.options["lr"] = 3e-3
    assert_follows_pytorch(task, device_backend, 50, bert)


def test_the_guide_runs_and_its_model_has_learnt(downloaded, tmp_path, monkeypatch):
    loading, training, serving = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(loading, names)
    names["texts"], names["labels"] = names["texts"][:500], names["labels"][:500]
    exec(training, names)
    exec(serving, names)
    assert names["trainer"].history[-1]["val_accuracy"] > 0.7
    assert names["verdict"] == "positive"
