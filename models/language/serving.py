"""Greedy generation in onnxruntime-genai."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def _continued(model: Any, prompt: Sequence[int], count: int, adapter: Path | None = None) -> list[int]:
    import onnxruntime_genai as og

    settings = og.GeneratorParams(model)
    settings.set_search_options(do_sample=False, max_length=len(prompt) + count)
    generator = og.Generator(model, settings)
    if adapter is not None:
        adapters = og.Adapters(model)
        adapters.load(str(adapter), "task")
        generator.set_active_adapter(adapters, "task")
    generator.append_tokens(list(prompt))
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[len(prompt) :].tolist()


def generate(folder: Path, prompt: Sequence[int], count: int, adapter: Path | None = None) -> list[int]:
    """Up to `count` tokens that follow the prompt's."""
    import onnxruntime_genai as og

    return _continued(og.Model(str(folder)), prompt, count, adapter)


def answer(folder: Path, questions: Sequence[str]) -> list[str]:
    import onnxruntime_genai as og

    model = og.Model(str(folder))
    tokenizer, chats = og.Tokenizer(model), (json.dumps([{"role": "user", "content": each}]) for each in questions)
    prompts = (tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True)) for chat in chats)
    return [tokenizer.decode(_continued(model, prompt.tolist(), 24)) for prompt in prompts]
