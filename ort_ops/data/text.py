"""Chats, prompts and plain text, as tokens. docs/language-models.md has the forms that a line may take."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ort_ops import arguments
from ort_ops.data import json_lines, uneven
from ort_ops.data.batches import Inputs
from ort_ops.data.chat import Message, Span, Tokenizer
from ort_ops.data.sources import Conventions, Openable, Rows, Source, Spread
from ort_ops.data.tokens import Groups, SourceAndTarget, Tokens
from ort_ops.errors import InputError, some
from ort_ops.onnx_io import folders
from ort_ops.target import MASK, PADDING, TARGET, TOKENS

_USUAL_LENGTH = 2048
_PAIR_KEYS = (("anchor", "positive"), ("query", "positive"), ("question", "answer"), ("sentence1", "sentence2"))
Record = Mapping[str, Any]
Example = dict[str, list[np.ndarray]]  # for each input, its row of each of the example's texts


def is_text_file(path: object) -> bool:
    is_path = isinstance(path, str | os.PathLike)
    return is_path and Path(path).suffix.lower() not in (".npz", ".parquet", ".csv") and not Path(path).is_dir()  # type: ignore[arg-type]


@dataclass(frozen=True)
class TextData(Openable):
    """A JSON Lines file, or a list of such objects.

    An example is cut after `max_length` tokens: by default 2048, or fewer if the model takes no more. `tokenizer` is
    a folder with a tokenizer.json, for a model that has none beside it.
    """

    source: str | os.PathLike[str] | Iterable[Record]
    _: KW_ONLY
    max_length: int | None = None
    tokenizer: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.max_length is not None:
            arguments.whole("max_length", self.max_length, 2)

    def _open(self, inputs: Inputs, conventions: Conventions, spread: Spread) -> Source:
        if not inputs.reads_text or TOKENS not in inputs.entries:
            raise InputError(
                f"Text is for a model that takes {TOKENS!r}, with the loss next_token, dpo or contrastive."
            )
        given = None if self.tokenizer is None else Path(self.tokenizer)
        own = given and folders.Folder([], folders.side_files(given.parent if given.is_file() else given))
        tokenizer, is_file = Tokenizer(own or conventions.folder), isinstance(self.source, str | os.PathLike)
        most = self.max_length or min(each for each in (tokenizer.longest, inputs.longest, _USUAL_LENGTH) if each)
        reader, label = _Reader(tokenizer, inputs, most), f"'{self.source}'" if is_file else "The data"
        try:
            if isinstance(self.source, str | os.PathLike):
                conventions.note_source(self.source)
                examples = reader.read(json_lines.records(Path(self.source)))
            else:
                examples = reader.read((f"entry {number}", each) for number, each in enumerate(self.source, 1))
        except OSError as error:
            raise InputError(f"Cannot read the data {label}: {error.strerror or error}. Check the path.") from None
        except InputError as error:
            raise InputError(f"{label} {error}") from None
        if reader.cut:
            left_out = f", and {reader.dropped} of them left out, as no token of an answer remained" * bool(
                reader.dropped
            )
            warnings.warn(
                f"{label}: {len(reader.cut)} of {len(examples) + reader.dropped} examples were cut to {most} tokens, "
                f"the first on {reader.cut[0]}{left_out}. A larger max_length (--max-length) keeps more.",
                stacklevel=2,
            )
        arrays = {name: uneven.of(row for example in examples for row in example[name]) for name in examples[0]}
        size = len(examples[0][TOKENS])
        arrays = {name: rows.reshape(-1, size) if size > 1 else rows for name, rows in arrays.items()}
        return Rows(inputs.arrays(arrays), np.arange(len(examples)), inputs, conventions)


def _string(record: Record, key: str) -> str:
    if not isinstance(found := record[key], str):
        raise InputError(f"{key!r} is {found!r:.60}, but must be text")
    return found


def _messages(given: Any, key: str, role: str | None = None) -> list[Message]:
    """Where a `role` is given, plain text stands for one message."""
    if role is not None and isinstance(given, str):
        return [{"role": role, "content": given}]
    if not isinstance(given, list) or not all(isinstance(each, Mapping) and "role" in each for each in given):
        raise InputError(f"{key!r} must be a list of objects, each with a `role` and its `content`")
    found: list[Message] = []
    for message in given:
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
            content = "".join(_string(part, "text") for part in content)
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise InputError(f"the content of a message is {content!r:.60}, but must be text")
        found.append({**message, "content": content or ""})
    return found


def _unknown(record: Record, expected: str) -> InputError:
    return InputError(f"it has {some(record) or 'no keys'}, but needs {expected}")


class _Reader:
    def __init__(self, tokenizer: Tokenizer, inputs: Inputs, most: int) -> None:
        self._tokenizer, self._inputs, self._most = tokenizer, inputs, most
        self.cut: list[str] = []
        self.dropped, self._was_cut = 0, False

    def read(self, records: Iterable[tuple[str, Any]]) -> list[Example]:
        examples: list[Example] = []
        for place, record in records:
            self._was_cut = False
            try:
                if not isinstance(record, Mapping):
                    raise InputError(f"it is {record!r:.60}, but must be an object")
                example = self._example({key: value for key, value in record.items() if value is not None})
                if examples and len(example[TOKENS]) != len(examples[0][TOKENS]):
                    raise InputError("it has another number of negatives than the first example")
                first = int(isinstance(self._inputs, Tokens))  # which nothing predicts
                counts = all((row[first:] != PADDING).any() for row in example.get(TARGET, ()))
                if not counts and not self._was_cut:
                    raise InputError("it has no token that would count. Give it an answer, or remove it")
            except InputError as error:
                raise InputError(f"has a bad example on {place}: {error}.") from None
            self.cut += [place] * self._was_cut
            self.dropped += not counts
            examples += [example] * counts
        if self.dropped and not examples:
            raise InputError(
                f"has no token that would count: all answers begin after {self._most} tokens. "
                "Raise max_length (--max-length)."
            )
        if not examples:
            raise InputError("has no examples.")
        return examples

    def _example(self, record: Record) -> Example:
        if isinstance(self._inputs, Groups):
            return self._group(record)
        if isinstance(self._inputs, SourceAndTarget):
            if not {"prompt", "completion"} <= record.keys():
                raise _unknown(record, "'prompt' and 'completion'")
            return self._for_encoder([_string(record, "prompt")]) | {
                TARGET: [self._sentence(_string(record, "completion"), ends=True)]
            }
        assert isinstance(self._inputs, Tokens)
        texts = self._preference(record) if self._inputs.group_size == 2 else [self._answered(record)]
        self._was_cut = any(len(tokens) > self._most for tokens, _ in texts)
        return {name: [text[index][: self._most] for text in texts] for index, name in enumerate((TOKENS, TARGET))}

    def _answered(self, record: Record) -> tuple[np.ndarray, np.ndarray]:
        if "messages" in record:
            return self._chat(_messages(record["messages"], "messages"), 0, record)
        if {"prompt", "completion"} <= record.keys():
            return self._completed(record, "completion")
        if "text" not in record:
            raise _unknown(record, "'messages', 'text', or 'prompt' and 'completion'")
        return self._plain("", _string(record, "text"))

    def _preference(self, record: Record) -> list[tuple[np.ndarray, np.ndarray]]:
        if not {"chosen", "rejected"} <= record.keys():
            raise _unknown(record, "'prompt', 'chosen' and 'rejected'")
        return [self._completed({"prompt": "", **record}, key) for key in ("chosen", "rejected")]

    def _completed(self, record: Record, key: str) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(record["prompt"], list) and not isinstance(record[key], list):
            return self._plain(_string(record, "prompt"), _string(record, key))
        answer = _messages(record[key], key, "assistant")
        if answer and answer[0]["role"] != "assistant":  # it repeats the prompt
            return self._chat(answer, len(answer) - 1, record)
        prompt = _messages(record["prompt"], "prompt", "user")
        return self._chat([*prompt, *answer], len(prompt), record)

    def _chat(self, messages: Sequence[Message], first: int, record: Record) -> tuple[np.ndarray, np.ndarray]:
        turns = [turn for turn in range(max(first, 1), len(messages)) if messages[turn]["role"] == "assistant"]
        if not turns:
            roles = some(dict.fromkeys(str(each["role"]) for each in messages)) or "none"
            raise InputError(
                f"it has no answer to learn. That needs the role 'assistant', after a question; its roles are {roles}"
            )
        turns = [turn for turn in turns if messages[turn].get("weight") != 0]
        text, spans = self._tokenizer.answers(messages, turns, record.get("tools"))
        tokens, ends = self._tokenizer.encode(text, adds_special=False)
        return tokens, _labels(tokens, ends, spans)

    def _plain(self, prompt: str, completion: str) -> tuple[np.ndarray, np.ndarray]:
        """The end token is added, so that the model learns to stop."""
        tokens, ends = self._tokenizer.encode(prompt + completion)
        labels, end = _labels(tokens, ends, [(len(prompt), len(prompt + completion))]), self._tokenizer.ends[:1]
        if not completion or not end:
            return tokens, labels
        kept = len(tokens) - int(len(tokens) > 0 and tokens[-1] == end[0])
        return np.append(tokens[:kept], end), np.append(labels[:kept], end)

    def _sentence(self, text: str, ends: bool = False) -> np.ndarray:
        tokens = self._tokenizer.encode(text)[0]
        if ends and len(tokens) and tokens[-1] not in self._tokenizer.ends:
            tokens = np.append(tokens, self._tokenizer.ends[:1]).astype(np.int64)
        if len(tokens) <= self._most:
            return tokens
        self._was_cut = True
        return self._tokenizer.encode(text, most=self._most)[0]

    def _for_encoder(self, texts: Sequence[str]) -> Example:
        rows = list(map(self._sentence, texts))
        if not all(map(len, rows)):
            raise InputError("one of its texts is empty")
        known = {TOKENS: rows, MASK: list(map(np.ones_like, rows)), "token_type_ids": list(map(np.zeros_like, rows))}
        return {name: each for name, each in known.items() if name in self._inputs.entries}

    def _group(self, record: Record) -> Example:
        if (keys := next((keys for keys in _PAIR_KEYS if record.keys() >= set(keys)), None)) is None:
            raise _unknown(record, "'anchor' and 'positive'")
        negatives = record.get("negative", [])
        negatives = negatives if isinstance(negatives, list) else [negatives]
        return self._for_encoder(
            [*(_string(record, key) for key in keys), *(_string({"negative": each}, "negative") for each in negatives)]
        )


def _labels(tokens: np.ndarray, ends: np.ndarray, spans: Iterable[Span]) -> np.ndarray:
    """A token counts if it ends within an answer."""
    counts = np.zeros(len(tokens), bool)
    for start, end in spans:
        counts |= (ends > start) & (ends <= end)
    return np.where(counts, tokens, PADDING)
