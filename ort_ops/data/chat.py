"""A model's own tokenizer and chat template."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np

from ort_ops.errors import InputError, ModelError
from ort_ops.onnx_io.folders import Folder

Message = Mapping[str, Any]
Span = tuple[int, int]  # of characters
_EXTRA = "Text needs tokenizers and Jinja. Run: pip install 'ort-ops[text]'"
_ANSWER_TAG = re.compile(r"(\{%[-+]?\s*(end)?)generation\b")  # transformers' own, which only marks the answers


def _refuse(message: str) -> None:
    raise InputError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071  (these are no paths)


class Tokenizer:
    def __init__(self, folder: Folder | None) -> None:
        try:
            import tokenizers
        except ImportError:
            raise InputError(_EXTRA) from None
        if folder is None or "tokenizer.json" not in folder.side_files:
            raise ModelError(
                "Text needs the model's tokenizer.json, and there is none beside it. Put it there, name its folder "
                "with TextData(..., tokenizer=...) (--tokenizer), or pass token numbers."
            )
        try:
            self._own = tokenizers.Tokenizer.from_buffer(folder.side_files["tokenizer.json"])
        except ValueError as error:
            raise ModelError(f"The model's tokenizer.json is damaged: {error}. Download it again.") from None
        self._own.no_padding()
        self._own.no_truncation()
        self.folder, self._config = (
            folder,
            folder.config("special_tokens_map.json") | folder.config("tokenizer_config.json"),
        )
        named = {key: each.get("content") if isinstance(each, dict) else each for key, each in self._config.items()}
        self._special = {key: each for key, each in named.items() if key.endswith("_token") and isinstance(each, str)}
        stated = folder.setting("eos_token_id")
        ends = [
            self._own.token_to_id(self._special.get("eos_token", "")),
            *(stated if isinstance(stated, list) else [stated]),
        ]
        self.ends = [each for each in ends if isinstance(each, int)]

    @property
    def longest(self) -> int | None:
        """The most tokens that the model was made for."""
        stated = (
            self.folder.config("sentence_bert_config.json").get("max_seq_length"),
            self.folder.setting("context_length", "max_position_embeddings", "n_positions"),
            self._config.get("model_max_length"),
        )
        return min((each for each in stated if isinstance(each, int) and each > 0), default=None)

    @property
    def has_template(self) -> bool:
        return bool(self._template_source())

    def _template_source(self) -> Any:
        source = self._config.get("chat_template") or self.folder.config("chat_template.json").get("chat_template")
        if isinstance(source, list):
            source = next((each.get("template") for each in source if each.get("name") == "default"), None)
        return self.folder.side_files.get("chat_template.jinja", b"").decode("utf-8-sig", "replace") or source

    @cached_property
    def _template(self) -> Any:
        try:
            from jinja2 import TemplateError, sandbox
        except ImportError:
            raise InputError(_EXTRA) from None
        if not isinstance(source := self._template_source(), str):
            raise ModelError(
                "The model has no chat template, so it cannot take messages. Give `prompt` and `completion` as text."
            )
        jinja = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _to_json
        jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            return jinja.from_string(_ANSWER_TAG.sub(lambda tag: tag[1] + ("if" if tag[2] else "if true"), source))
        except (TemplateError, RecursionError) as error:
            raise ModelError(f"The model's chat template is not valid Jinja: {error}. Download it again.") from None

    def render(self, messages: Sequence[Message], asks: bool = False, tools: Any = None) -> str:
        """With `asks`, up to where the next answer begins."""
        template = self._template
        try:
            return template.render(messages=messages, add_generation_prompt=asks, tools=tools, **self._special)
        except Exception as error:  # a template is a program, and may fail in any way
            raise InputError(f"the model's chat template refuses it: {str(error).rstrip('.')[:300]}") from None

    def answers(self, messages: Sequence[Message], turns: Sequence[int], tools: Any) -> tuple[str, list[Span]]:
        """The whole chat, and where these turns lie in it: from the end of their headers, with their end marks."""
        whole, spans = self.render(messages, tools=tools), []
        for turn in turns:
            before, after = (self.render(messages[: turn + done], not done, tools) for done in (0, 1))
            start, end = _shared_length(before, whole), _shared_length(after, whole)
            content = str(messages[turn].get("content") or "").strip()
            # Some templates write the latest turn in another way, such as with its reasoning.
            place, own = whole.find(content, start), after.find(content, _shared_length(before, after))
            if end < len(after) and content and min(place, own) >= 0:
                end = place + len(content)
                end += _shared_length(after[own + len(content) :], whole[end:])
            spans.append((start, end))
        return whole, spans

    def encode(self, text: str, adds_special: bool = True, most: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and the character before which each ends. A text that is cut to `most` keeps its marks."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"it holds a broken character, {text[error.start]!r}. Save the file as UTF-8") from None
        found = self._own.encode(text, add_special_tokens=False)
        if most is not None:
            found.truncate(max(most - self._own.num_special_tokens_to_add(False), 1))
        found = self._own.post_process(found) if adds_special else found
        return np.array(found.ids, np.int64), np.array([end for _, end in found.offsets], np.int64)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._own.decode(list(tokens))
