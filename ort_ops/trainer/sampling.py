"""A language model's answer to one prompt, to show how training goes."""

import json
import sys
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ort_ops import arguments
from ort_ops.data.chat import Tokenizer
from ort_ops.errors import InputError
from ort_ops.target import DECODER_PREFIX, TOKENS
from ort_ops.trainer.callbacks import Callback
from ort_ops.trainer.run import Run


@dataclass(frozen=True)
class Sample(Callback):
    """Prints the most likely answer after each epoch. It uses no cache, so keep `max_new_tokens` small.

    The prompt goes through the model's chat template, if there is one, unless `chat` is False.
    """

    prompt: str
    _: KW_ONLY
    max_new_tokens: int = 32
    chat: bool = True

    def __post_init__(self) -> None:
        arguments.whole("max_new_tokens", self.max_new_tokens, 1)
        if not isinstance(self.prompt, str) or not self.prompt:
            raise InputError(f"The sample's prompt is {self.prompt!r}, but must be some text.")

    def _begin(self, run: Run) -> None:
        if run.step.description.packing is None:
            raise InputError("A sample needs a language model, with the loss next_token or dpo.")
        Tokenizer(run.folder)

    def on_epoch(self, trainer: Any, row: Mapping[str, float]) -> None:
        if not trainer.rank:
            answer = self._answer(trainer, trainer._run)
            print(
                " -> ".join(
                    json.dumps(each, ensure_ascii=not each.replace("\n", "").isprintable())
                    for each in (self.prompt, answer)
                ),
                file=sys.stderr,
            )

    def _answer(self, trainer: Any, run: Run) -> str:
        tokenizer, fed = Tokenizer(run.folder), run.step.builder.inputs
        has_encoder = DECODER_PREFIX + TOKENS in fed
        is_chat = self.chat and tokenizer.has_template and not has_encoder
        text = tokenizer.render([{"role": "user", "content": self.prompt}], asks=True) if is_chat else self.prompt
        prompt, name = (
            tokenizer.encode(text, adds_special=not is_chat)[0].tolist(),
            DECODER_PREFIX * has_encoder + TOKENS,
        )
        tokens = [tokenizer.folder.setting("decoder_start_token_id")] if has_encoder else prompt
        given, (rows, width) = len(tokens), (n if isinstance(n, int) else 0 for n in fed[name].shape or (0, 0))
        while len(tokens) < min(given + self.max_new_tokens, width or np.inf):
            batch = {TOKENS: [prompt] * max(rows, 1), name: [tokens + [0] * (width - len(tokens))] * max(rows, 1)}
            logits = trainer.predict(batch, max(rows, 1))[run.step.description.targets[0].output]
            if (token := int(logits[0, len(tokens) - 1].argmax())) in tokenizer.ends:
                break
            tokens = [*tokens, token]
        return tokenizer.decode(tokens[given:])
