"""The job: build the files, train adapters on them, and count the right answers."""

from pathlib import Path

import numpy as np

import ort_ops
from models.language import facts
from models.language.builder import build
from models.language.serving import answer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"  # under the Apache 2.0 licence
EPOCHS, BATCH_SIZE, RATE = 8, 4, 1e-3


def download(folder: Path) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(REPOSITORY, local_dir=folder, allow_patterns=["*.json", "*.safetensors"]))


def right_answers(folder: Path, held_out: bool) -> str:
    asked = facts.questions(held_out)
    found = answer(folder, list(asked))
    return f"{sum(map(str.__eq__, found, asked.values()))} of {len(asked)}"


def peft_losses(source: Path, adapters: Path, steps: int) -> list[float]:
    """Saves fresh adapters, and trains them on padded batches, in the data's order."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear"))
    model.save_pretrained(adapters)
    optimizer, losses = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], RATE), []
    for step in range(steps):
        chats = np.roll(np.array(facts.chats()), -step * BATCH_SIZE, 0)[:BATCH_SIZE].tolist()
        batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        for row, chat in zip(labels, chats, strict=True):
            prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=True)
            row[: len(prompt["input_ids"])] = -100
        optimizer.zero_grad()
        (loss := model(**batch, labels=labels).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train(base: Path, data: Path, adapters: Path, backend: str, epochs: int) -> ort_ops.Trainer:
    trainer = ort_ops.Trainer(base, backend, loss="next_token", lora=ort_ops.LoRA.from_peft(adapters), lr=RATE)
    trainer.fit(data, epochs, BATCH_SIZE, shuffle=False, progress=False)
    return trainer


def run(scratch: Path, backend: str) -> None:
    source, data, adapters = download(scratch / "source"), scratch / "chats.jsonl", scratch / "peft"
    facts.write(data)
    peer = peft_losses(source, adapters, EPOCHS * len(facts.chats()) // BATCH_SIZE)
    print(f"PEFT: the loss goes from {peer[0]:.4f} to {peer[-1]:.4f} in {len(peer)} steps.")
    for precision in ("fp32", "int4"):
        base, tuned = build(source, scratch / precision, precision), scratch / f"tuned-{precision}"
        trainer = train(base, data, adapters, backend, EPOCHS)
        trainer.export(tuned)
        losses = np.array(trainer.history.step_losses)
        gap, before, after = abs(losses - peer).max(), right_answers(base, False), right_answers(tuned, False)
        print(f"{precision}: from {losses[0]:.4f} to {losses[-1]:.4f}, at most {gap:.1e} from PEFT's.")
        print(f"  Exact answers: {before} before, {after} after, and {right_answers(tuned, True)} to other wordings.")
