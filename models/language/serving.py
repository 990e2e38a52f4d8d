"""Greedy generation in onnxruntime-genai."""

import json
from collections.abc import Sequence
from pathlib import Path


def generate(folder: Path, prompt: Sequence[int], count: int, adapter: Path | None = None) -> list[int]:
    """Up to `count` tokens that follow the prompt's."""
    import onnxruntime_genai as og

    model = og.Model(str(folder))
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


def answer(folder: Path, question: str) -> str:
    import onnxruntime_genai as og

    tokenizer = og.Tokenizer(og.Model(str(folder)))
    prompt = tokenizer.apply_chat_template(
        json.dumps([{"role": "user", "content": question}]), add_generation_prompt=True
    )
    return tokenizer.decode(generate(folder, tokenizer.encode(prompt).tolist(), 40))
