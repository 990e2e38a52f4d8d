"""JSON Lines, chat templates and the command line."""

import json
import subprocess
import sys

import numpy as np
import pytest

import ort_ops
from ort_ops.cli import main
from tests.language import tiny
from tests.language.tokenizer import TEMPLATE, write_tokenizer


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


LINES = [{"messages": chat("héllo", "oui")}, {"prompt": "1+1=", "completion": "2"}, {"text": "a\u2028b"}]


def write(path, records):
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records))
    return path


def new(folder, **options):
    return ort_ops.Trainer(folder, "cpu", **{"loss": "next_token", "lora": "*", **options})


def shown(folder, data, template=TEMPLATE, **options):
    """Each text, with brackets around the runs of tokens that count."""
    tokenizer, trainer = write_tokenizer(folder, template), new(folder, **options)
    arrays = trainer._sources.open(data if isinstance(data, ort_ops.TextData) else ort_ops.TextData(data)).arrays
    found = []
    for tokens, labels in zip(arrays["input_ids"].flat, arrays["target"].flat, strict=True):
        runs = np.split(np.arange(len(tokens)), np.flatnonzero(np.diff(labels == -100)) + 1)
        texts = [tokenizer.decode(tokens[run].tolist(), skip_special_tokens=False) for run in runs]
        found.append("".join(t if labels[run[0]] == -100 else f"[{t}]" for t, run in zip(texts, runs, strict=True)))
    return found


CLEAN = ["<s>u:héllo</s><s>a:[oui</s>]", "1+1=[2</s>]", "[a\u2028b</s>]"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": chat("q", "a", "q", "q")}, "<s>u:q</s><s>a:[a</s>]<s>u:q</s><s>a:[q</s>]"),
        (
            {"prompt": chat("q", "a", "r"), "completion": chat("", "b")[1:]},
            "<s>u:q</s><s>a:a</s><s>u:r</s><s>a:[b</s>]",
        ),
        ({"messages": chat("{{ 7*7 }}", [{"type": "text", "text": "a"}])}, "<s>u:{{ 7*7 }}</s><s>a:[a</s>]"),
        ({"text": "done</s>", "messages": None, "id": 4}, "[done</s>]"),
    ],
)
def test_only_the_answers_count(folder, record, expected):
    assert shown(folder, [record]) == [expected]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE.replace("{{ message.content }}", "{% generation %}{{ message.content }}{%- endgeneration %}"), "[b</s>]"),
        (TEMPLATE.replace("{{ message.content }}", "{{ '<think>' if loop.last and loop.index is even }}{{ message.content }}"), "[<think>b</s>]"),
        (TEMPLATE.replace("{% endif %}", "{% else %}{{ pad_token }}{% endif %}"), "[b</s><pad>]"),
    ],
    ids=["marked", "reasoning in the last turn", "a closing token"],
)  # fmt: skip
def test_templates_whose_turns_depend_on_what_follows(folder, template, expected):
    found = shown(folder, [{"messages": chat("q", "a", "r", "b")}], template)
    assert found == [f"<s>u:q</s><s>a:[a</s>]<s>u:r</s><s>a:{expected}"]


@pytest.mark.parametrize(
    "template",
    ["{{ messages.__class__.__mro__[1].__subclasses__() }}", "{{ messages.clear() }}", "{{ range(10**9)|list }}"],
)
def test_a_template_runs_in_the_sandbox(folder, template):
    with pytest.raises(ort_ops.Error, match=r"chat template refuses it: .*(unsafe|sandbox)"):
        shown(folder, LINES[:1], template)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: json.dumps(LINES, indent=2).encode(),
        lambda text: "\n".join(json.dumps(each, indent=1) for each in LINES).encode(),
    ],
    ids=["BOM", "UTF-16", "blank lines", "no last newline", "a list", "indented"],
)
def test_a_file_as_people_save_it(folder, tmp_path, saved):
    path = write(tmp_path / "data.jsonl", LINES)
    path.write_bytes(saved(path.read_text()))
    assert shown(folder, path) == CLEAN


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "is not JSON from line 2 on"),
        ("[" * 100_000, "from line 2 on .it is nested too deeply"),
        ('"a"', "line 2: it is 'a', but must be an object"),
        ('{"input": "a", "output": "b"}', "line 2: it has 'input', 'output', but needs 'messages'"),
        (
            '{"messages": [{"role": "human", "content": "a"}, {"role": "gpt", "content": "b"}]}',
            "line 2: .*'human', 'gpt'",
        ),
        ('{"messages": [{"from": "human", "value": "a"}]}', "line 2: .*each with a `role`"),
        ('{"prompt": "a", "completion": 4}', "line 2: 'completion' is 4, but must be text"),
        ('{"prompt": "a", "completion": ""}', "line 2: it has no token that would count"),
        ('{"text": "\\ud83d"}', "line 2: it holds a broken character"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named(folder, tmp_path, line, message):
    (path := tmp_path / "data.jsonl").write_text('{"text": "a"}\n' + line + '\n{"text": "a"}\n')
    with pytest.raises(ort_ops.Error, match=f"data.jsonl' .*{message}"):
        new(folder).fit(path)


def test_cut_examples_are_counted(folder):
    records = [{"text": "ab"}, {"text": "abcdef"}, {"prompt": "abcd", "completion": "e"}]
    with pytest.warns(
        UserWarning, match="2 of 3 examples were cut to 4 tokens, the first on entry 2, and 1 of them left out"
    ):
        assert shown(folder, ort_ops.TextData(records, max_length=4)) == ["[ab</s>]", "[abcd]"]
    with pytest.raises(ort_ops.Error, match="no token that would count"):
        shown(folder, ort_ops.TextData(records[2:], max_length=4))
    with pytest.warns(UserWarning, match=f"cut to {tiny.LONGEST} tokens"):
        shown(folder, [{"text": "a" * 500}])


def test_preferences_count_the_last_answer_alone(folder):
    records = [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"chosen": chat("q", "a", "r", "c"), "rejected": chat("q", "d")},
    ]
    chats = ["<s>u:q</s><s>a:a</s><s>u:r</s><s>a:[c</s>]", "<s>u:q</s><s>a:[d</s>]"]
    assert shown(folder, records, loss="dpo") == ["q[a</s>]", "q[b</s>]", *chats]


def test_text_needs_a_tokenizer(folder):
    trainer = new(tiny.model())
    with pytest.raises(ort_ops.Error, match="needs the model's tokenizer"):
        trainer.fit(ort_ops.TextData(LINES))
    assert trainer.evaluate(ort_ops.TextData(LINES, tokenizer=folder)) == new(folder).evaluate(ort_ops.TextData(LINES))


def test_the_command_teaches_an_answer_without_pytorch(folder, tmp_path):
    data, tuned = write(tmp_path / "chats.jsonl", [{"messages": chat("x", "why")}] * 2), tmp_path / "tuned"
    options = "--loss next_token --lora * --epochs 60 --lr 0.03 --metrics perplexity --sample x --backend cpu".split()
    script = "import sys; sys.modules['torch'] = None; from ort_ops.cli import main; sys.exit(main(sys.argv[1:]))"
    done = subprocess.run(
        [sys.executable, "-c", script, "train", f"{folder}/", data, *options, "-o", f"{tuned}/"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.endswith('"x" -> "why"\n')
    assert "perplexity 1" in done.stderr.splitlines()[-2]
    assert {path.name for path in tuned.iterdir()} == {path.name for path in folder.iterdir()}
    tokens = write_tokenizer(folder).encode("<s>u:x</s><s>a:why</s>").ids
    assert tiny.logits(tuned / "model.onnx", tokens).argmax(1)[-5:-1].tolist() == tokens[-4:]


def test_the_command_resumes_and_spares_the_base(folder, tmp_path, capsys):
    data = write(tmp_path / "chats.jsonl", LINES)
    command = [
        "train",
        str(folder),
        str(data),
        "--loss",
        "next_token",
        "--lora",
        "*",
        "--dora",
        "--batch-size",
        "2",
        "-o",
    ]
    assert main([*command, str(folder)]) == 1
    assert "would overwrite the input" in capsys.readouterr().err
    assert main([*command, str(tmp_path / "whole"), "--epochs", "2"]) == 0
    assert main([*command, str(tmp_path / "parts"), "--checkpoint", str(tmp_path / "run")]) == 0
    assert (
        main([*command, str(tmp_path / "parts"), "--checkpoint", str(tmp_path / "run"), "--epochs", "2", "--resume"])
        == 0
    )
    np.testing.assert_array_equal(*(tiny.logits(tmp_path / each / "model.onnx", [4, 5]) for each in ("whole", "parts")))
    assert main(["check", str(folder), "--lora", "*"]) == 0
    assert main(["profile", str(folder), "--lora", "*", "--loss", "next_token", "--length", "9"]) == 0
