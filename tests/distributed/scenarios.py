"""Runs that must end alike on any number of processes. As a program, it stores what each gave on this process."""

import pickle
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import ort_ops
from ort_ops import losses, optim
from tests.data.test_images import folder as photographs
from tests.data.test_images import mirror_model
from tests.helpers import classification, linear, network, normal, regression, stack, tokens
from tests.language import tiny

QUIET = {"progress": False}


def outcome(trainer):
    return {"state": trainer.state(), "history": list(trainer.history), "losses": list(trainer.history.step_losses)}


def uneven_and_empty_parts(new, folder):
    """With BatchNormalization and Dropout. The last batch has two rows."""
    trainer, data = new(network(), loss="cross_entropy", lr=0.01), classification(37)
    trainer.fit(data, 2, 7, validation=classification(8), metrics=["accuracy", "auc", "f1"], **QUIET)
    return outcome(trainer)


def ignored_labels_weights_and_clipping(new, folder):
    loss, data = losses.CrossEntropy(class_weights=[1, 2, 5], sample_weight=True), classification(25)
    data["target"][:9], data["sample_weight"] = -100, abs(normal(25))
    trainer = new(network(), loss=loss, optimizer=optim.chain(optim.ClipByGlobalNorm(0.1), optim.SGD(0.5)))
    trainer.fit(data, 2, 6, shuffle=False, **QUIET)
    return outcome(trainer)


def packed_texts(new, folder):
    """The last batch has one text."""
    trainer = new(tiny.model(), loss="next_token", lora="*", optimizer=optim.SGD(0.1))
    trainer.fit({"input_ids": [list(range(3, end)) for end in (9, 5, 20, 7, 11)]}, 2, 4, metrics="perplexity", **QUIET)
    return outcome(trainer)


def accumulation_and_an_average(new, folder):
    chain = optim.chain(optim.Accumulate(3), optim.MovingAverage(0.5), optim.Muon(0.01))
    trainer = new(network(), loss="cross_entropy", optimizer=chain)
    trainer.fit(classification(33), 2, 8, **QUIET)
    return outcome(trainer)


def loss_scaling(new, folder):
    """Only one row overflows."""
    trainer, data = new(linear(dtype="float16"), loss="mse", optimizer="sgd", lr=1e-3), regression(24)
    data["target"][20] = 50
    trainer.fit(data, 2, 6, shuffle=False, **QUIET)
    return outcome(trainer)


def given_batches_and_recomputation(new, folder):
    trainer = new(stack(2, 48, dropout=0.2), loss="cross_entropy", optimizer="sgd", lr=0.1, recompute=True)
    trainer.fit([tokens(5, 4 + number % 2, number) for number in range(6)], **QUIET)
    return outcome(trainer)


def attention_with_dropout(new, folder):
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["n", "length", 16])
    q, k, v = (
        (x @ g.weight(name, normal(16, 16, seed=ord(name)) / 4)).reshape(g.Shape(x)[:2], 2, 8).transpose(0, 2, 1, 3)
        for name in "qkv"
    )
    mixed = g.Dropout(g.Softmax(q @ k.transpose(0, 1, 3, 2) * 0.3), np.float32(0.3)) @ v
    trainer = new(g.model(y=mixed.transpose(0, 2, 1, 3).reshape(g.Shape(x))), loss="mse", optimizer="sgd", lr=0.5)
    assert any("Attention" in node.op_type for node in trainer._run.step.builder.nodes)
    trainer.fit((normal(20, 5, 16), normal(20, 5, 16, seed=1)), 1, 5, **QUIET)
    return outcome(trainer)


def ragged_rows(new, folder):
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["rows", 3], levels=1)
    hidden = g.Dropout(g.Tanh(x @ g.weight("w", normal(3, 2))), np.float32(0.3))
    trainer = new(g.model(y=ort_ops.ops.sequence_pool(hidden, mode="sum")), loss="mse", lr=0.01)
    sequences = [normal(row % 4, 3, seed=row) for row in range(13)]
    trainer.fit({"x": sequences, "target": normal(13, 2)}, 2, 6, **QUIET)
    return outcome(trainer)


def augmented_images(new, folder):
    """Each process makes a folder of its own."""
    trainer = new(mirror_model(), loss="cross_entropy", optimizer="sgd", lr=0.01)
    with tempfile.TemporaryDirectory() as scratch:
        trainer.fit(ort_ops.ImageFolder(photographs(Path(scratch), 8)), 2, 4, validation=0.2, **QUIET)
    return outcome(trainer)


def early_stopping_on_all_rows(new, folder):
    def first_error(output, target):
        """It depends on the rows' order."""
        return float(abs(output - target)[:, 0] @ np.arange(len(target)))

    trainer = new(linear(), loss="l1", optimizer="sgd", lr=1.0)
    watched = {"metrics": first_error, "monitor": "val_first_error", "mode": "min", "patience": 2}
    trainer.fit(regression(30), 30, 8, validation=0.3, **watched, **QUIET)
    return outcome(trainer)


SAME_RESULT = [
    uneven_and_empty_parts,
    ignored_labels_weights_and_clipping,
    accumulation_and_an_average,
    loss_scaling,
    given_batches_and_recomputation,
    attention_with_dropout,
    ragged_rows,
    packed_texts,
    augmented_images,
    early_stopping_on_all_rows,
]


def error_of(call):
    try:
        call()
    except ort_ops.Error as error:
        return str(error)


def bad_batches(new, folder):
    """The last process has each. The good batch after them shows that all are still in time."""
    trainer, good = new(network(), loss="cross_entropy"), classification(4)
    before, errors = trainer.state(), {}
    for name, change in (
        ("label", {"target": np.array([0, 1, 7, 1])}),
        ("number", {"x": good["x"] * np.inf}),
        ("shape", {"x": normal(4, 5)}),
    ):
        batch = good | change if trainer.rank == trainer.processes - 1 else good
        errors[name] = error_of(lambda batch=batch: float(trainer.step(batch)))
    return {"errors": errors, "before": before, "after": trainer.state(), "loss": float(trainer.step(good))}


def mismatches(new, folder):
    trainer = new(linear(), loss="mse")
    rank, data = trainer.rank, regression()
    data["x"][17, 1] += rank
    return {
        "model": error_of(lambda: new(linear(3 + rank), loss="mse")),
        "options": error_of(lambda: new(linear(), loss="l1" if rank else "mse")),
        "optimiser": error_of(lambda: new(linear(), loss="mse", lr=0.1 + rank)),
        "data": error_of(lambda: trainer.fit(data, **QUIET)),
        "fit": error_of(lambda: trainer.fit(regression(), 1 + rank, **QUIET)),
    }


def half_a_run(new, folder):
    trainer = new(network(), loss="cross_entropy", lr=0.01)
    trainer.fit(classification(37), 1, 7, checkpoint=folder / "run", **QUIET)
    trainer.export(folder / "model.onnx")
    return {"held": len(trainer._stepper.state.names)}


def main(backend, folder):
    found = {}
    for mode in (True, "sharded"):
        new = partial(ort_ops.Trainer, backend=backend, threads=1, distributed=mode)
        for scenario in (*SAME_RESULT, bad_batches, mismatches, half_a_run):
            found[scenario.__name__, mode] = scenario(new, folder / str(mode))
    folder.mkdir(exist_ok=True)
    (folder / f"{new(linear(), loss='mse').rank}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
