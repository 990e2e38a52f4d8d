import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops import optim
from ort_ops.cli import main
from ort_ops.runtime import backends
from tests.helpers import (
    assert_same_bits,
    classification,
    initializers,
    linear,
    network,
    normal,
    plain_session,
    predict,
    trainer,
)
from tests.support import parse

DATA = classification(rows=60)
TRAIN = "train model.onnx data.npz --loss cross_entropy --threads 1 -o out.onnx"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "model.onnx")
    np.savez("data.npz", **DATA)
    rows = (
        f"{';'.join(map(str, x))};{'abc'[label]}" for x, label in zip(DATA["x"].tolist(), DATA["target"], strict=True)
    )
    Path("data.csv").write_text("\n".join(["p;q;r;Kind", *rows]).replace(".", ","))


def run(command):
    return main(command.split())


def written(path="out.onnx"):
    return initializers(onnx.load(path))


def test_train_writes_a_better_model_that_runs_in_plain_onnx_runtime(backend, capsys):
    assert run(f"{TRAIN} --epochs 20 --lr 0.05 --backend {backend}") == 0
    assert (predict("out.onnx", x=DATA["x"]).argmax(1) == DATA["target"]).mean() > 0.85
    assert f"Wrote out.onnx after 40 steps on the {backend} back end" in capsys.readouterr().out
    assert {path.name for path in Path().iterdir()} == {"model.onnx", "data.npz", "data.csv", "out.onnx"}


def test_the_same_seed_gives_the_same_weights_from_npz_and_csv(capsys):
    run(f"{TRAIN} --seed 1")
    first = written()
    run(f"{TRAIN.replace('npz', 'csv')} --seed 1 --target kind")
    assert_same_bits(written(), first)
    assert '["a", "b", "c"]' in capsys.readouterr().out
    run(f"{TRAIN} --seed 2")
    assert not np.array_equal(written()["first.weight"], first["first.weight"])


def test_precision_and_recomputation_are_passed_on():
    run(f"{TRAIN} --precision bfloat16 --recompute")
    one = trainer("model.onnx", "auto", loss="cross_entropy", precision="bfloat16")
    one.fit(DATA)
    assert_same_bits(written(), initializers(one.export()))


def test_the_options_mean_what_they_do_in_python():
    options = (
        "--head 3 --lora first.* --lora-rank 2 --class-weights 1 2 3 --label-smoothing 0.1 "
        "--optimizer sgd --lr 0.1 --momentum 0.9 --weight-decay 0.1 --no-decay *.bias "
        "--clip-norm 0.5 --accumulate 2 --warmup 1 --schedule linear "
        "--epochs 3 --batch-size 8 --validation 0.25 --metrics accuracy "
        "--patience 2 --history history.csv --seed 4"
    )
    assert run(f"{TRAIN} {options}") == 0
    rule = optim.SGD(0.1, momentum=0.9, weight_decay=0.1, no_decay="*.bias")
    one = trainer(
        ort_ops.add_head(network(), 3, seed=4),
        "auto",
        loss=ort_ops.losses.CrossEntropy(class_weights=[1, 2, 3], label_smoothing=0.1),
        optimizer=optim.chain(optim.Accumulate(2), optim.ClipByGlobalNorm(0.5), rule, optim.Linear(warmup=1)),
        lora=ort_ops.LoRA("first.*", rank=2),
        seed=4,
    )
    one.fit(DATA, 3, 8, validation=0.25, metrics="accuracy", patience=2).to_csv("expected.csv")
    assert_same_bits(written(), initializers(one.export()))
    assert Path("history.csv").read_text() == Path("expected.csv").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(("how", "options"), [("SIGINT", ""), ("SIGKILL", "--checkpoint-every 1")])
def test_a_run_that_was_stopped_resumes_to_the_same_bits(how, options, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(Path(ort_ops.__file__).parent.parent), prepend=":")
    command = f"{TRAIN} --batch-size 4 --backend standard"
    arguments = [sys.executable, "-m", "ort_ops", *f"{command} --epochs 100000 {options}".split()]
    hearing = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}  # a background job ignores Ctrl-C
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, **hearing) as process:
        assert any(line.startswith("epoch 1/") for line in process.stderr)
        time.sleep(0.01)
        process.send_signal(getattr(signal, how))
        said = process.stderr.read()
    if how == "SIGINT":
        assert (process.returncode, "--resume" in said, "Traceback" in said) == (130, True, False)

    epochs = len(ort_ops.Trainer.load("out.onnx.checkpoint").history) + 2
    assert run(f"{command} --epochs {epochs}") == 1
    assert "Pass --resume" in capsys.readouterr().err
    run(f"{command} --epochs {epochs} -o unbroken.onnx")
    for _ in range(2):  # the second time, there is nothing left to do
        assert run(f"{command} --epochs {epochs} --resume") == 0
        assert_same_bits(written(), written("unbroken.onnx"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{TRAIN} -o ./model.onnx", "would overwrite the input.*--overwrite"),
        (f"{TRAIN} -o data.npz --overwrite", "would overwrite the input 'data.npz'"),
        (f"{TRAIN} --history model.onnx --overwrite", "would overwrite the input"),
        (f"{TRAIN} -o nowhere/out.onnx", "is missing or read-only"),
        (TRAIN.replace("model.onnx", "data.csv"), "not an ONNX model"),
        (TRAIN.replace("data.npz", "missing.csv"), "Cannot read the data 'missing.csv'"),
        (TRAIN.replace("npz", "csv"), "no column 'target'; it has 'p', 'q', 'r', 'Kind'.*--target"),
        (f"{TRAIN} --loss hinge", "no loss 'hinge'"),
        (f"{TRAIN} --backend gpu", "no back end 'gpu'"),
        (f"{TRAIN} --momentum 0.9", "--momentum does not apply to adamw"),
        (f"{TRAIN} --epochs 0", "--epochs is 0"),
        (f"{TRAIN} --resume", "is not a checkpoint"),
        ("grad model.onnx -o model.onnx", "would overwrite the input"),
        ("lower missing.onnx -o out.onnx", "Cannot read the model"),
    ],
)
def test_an_error_is_one_message_and_loses_nothing(command, message, capsys):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run(command) == 1
    assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_late_bad_batch_saves_the_run_and_resume_goes_on_after_it(capsys):
    data = classification(rows=240)
    data["target"][221] = 7
    np.savez("data.npz", **data)
    command = f"{TRAIN} --batch-size 2 --no-shuffle"
    assert run(command) == 1
    assert re.search(r"(?s)Step 111: .*target\[1\] is 7.*rows 220, 221.*--resume", capsys.readouterr().err)
    assert run(f"{command} --resume") == 0
    assert "after 119 steps" in capsys.readouterr().out


def test_overwrite_replaces_the_model_when_asked():
    run(TRAIN)
    assert run(f"{TRAIN} -o model.onnx --overwrite") == 0
    assert_same_bits(written("model.onnx"), written())


def test_info_says_why_a_back_end_does_not_work(capsys):
    assert run("info") == 0
    said = capsys.readouterr().out
    for name in backends.BACKENDS:
        problem = backends.problem(name)
        assert re.search(f"{name} +{'works' if problem is None else 'does not work. ' + re.escape(problem)}", said)


def test_check_shows_what_trains_what_is_shared_and_what_blocks(capsys):
    model = parse(
        """m (float[n, 2] x) => (float[n, 2] y) <float[2] early = {1, 2}, float[2] gain = {1, 1}, float two = {2}> {
            a = Mul(x, early) [odd] b = my.Mystery(a)
            [one] c = Mul(b, gain) d = Pow(c, two) [other] y = Mul(d, gain) }""",
        my=1,
    )
    onnx.save(model, "odd.onnx")
    assert run("check odd.onnx") == 1
    sections = {part.splitlines()[0]: part for part in capsys.readouterr().out.split("\n\n")}
    assert "early" in sections["Would train: 2 tensors, 4 numbers"]
    assert "two  float32[]  a setting of Pow" in sections["Constants"]
    assert "gain  'one', 'other'" in sections["Shared"]
    assert "--split" in sections["Warnings"]
    assert "Mystery 'odd': no gradient rule" in sections["Blocks training"]
    assert run("check model.onnx --frozen first.*") == 0
    assert re.search(r"Frozen: 1 tensor, 24 numbers\n +first.weight(.|\n)*Nothing blocks", capsys.readouterr().out)


def test_grad_and_lower_write_models_for_plain_onnx_runtime():
    onnx.save(linear(), "linear.onnx")
    assert run("grad linear.onnx --wrt w b -o grad.onnx") == 0
    assert run("lower grad.onnx -o lowered.onnx") == 0
    assert {node.domain for node in onnx.load("lowered.onnx").graph.node} == {""}
    d_w, d_b = plain_session("lowered.onnx").run(["w_grad", "b_grad"], {"x": normal(5, 3)})
    np.testing.assert_allclose([*d_w[:, 0], *d_b], [*normal(5, 3).sum(0), 5], rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("model.onnx", "other.onnx"), "run on another model than 'other.onnx'"),
        (("cross_entropy", "l1"), "with --loss 'cross_entropy', not 'l1'"),
        (("--clip-norm 1", "--clip-norm 2"), "with --clip-norm 1.0, not 2.0"),
        (("--threads", "--frozen first.* --threads"), "with --frozen left out, not"),
    ],
)
def test_resume_refuses_what_is_not_the_checkpoints(change, message, capsys):
    command = f"{TRAIN} --clip-norm 1 --checkpoint run"
    run(command)
    onnx.save(linear(outputs=3), "other.onnx")
    before = Path("out.onnx").read_bytes()
    assert run(f"{command.replace(*change)} --resume --epochs 2") == 1
    assert message in capsys.readouterr().err
    assert Path("out.onnx").read_bytes() == before


def test_resume_takes_a_moved_model_and_options_that_are_left_out(capsys):
    run(f"{TRAIN} --clip-norm 1 --optimizer sgd --checkpoint run")
    Path("model.onnx").rename("moved.onnx")
    assert run(f"{TRAIN.replace('model', 'moved')} --checkpoint run --resume --epochs 2 --lr 0.1") == 0
    assert "--optimizer 'sgd', which goes on so" in capsys.readouterr().err


def test_resume_says_when_it_has_nothing_to_compare_with(capsys):
    trainer("model.onnx", loss="cross_entropy").save("run")
    assert run(f"{TRAIN} --checkpoint run --resume") == 0
    assert "does not say which command made it" in capsys.readouterr().err


def test_check_says_what_is_fused_and_why_the_rest_is_not(tmp_path, capsys):
    g = ort_ops.Builder()
    hidden = g.input("x", "float32", ["n", 3]) @ g.weight("w", np.eye(3, 4, dtype=np.float32) + 0.1)
    onnx.save(g.model(y=g.Softmax(g.Relu(hidden), axis=0, name="over_rows")), tmp_path / "model.onnx")
    assert main(["check", str(tmp_path / "model.onnx"), "--no-numeric"]) == 0
    fused, missed = capsys.readouterr().out.split("Fused operators")[1].split("Not fused")
    assert fused.split() == ["Linear", "1", "Activation", "1"]
    assert "'over_rows'  softmax: it is not known to run along the last axis" in missed
