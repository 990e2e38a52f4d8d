"""Exports and generates with Optimum: `export SOURCE FOLDER TASK`, or `generate FOLDER IDS COUNT`."""

import json
import sys
from pathlib import Path


def export(source, folder, task):
    from optimum.exporters.onnx import main_export

    main_export(source, folder, task=task, do_validation=False)


def generate(folder, ids, count):
    """Prints the new tokens, once for each way to run the folder."""
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSeq2SeqLM

    ids, results = torch.tensor([json.loads(ids)]), []
    has_encoder = Path(folder, "encoder_model.onnx").exists()
    for options in [{"use_merged": True}, {"use_merged": False}] if has_encoder else [{}]:
        kind = ORTModelForSeq2SeqLM if has_encoder else ORTModelForCausalLM
        model = kind.from_pretrained(folder, provider="CPUExecutionProvider", **options)
        made = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=int(count))
        results.append(made[0, 1 if has_encoder else ids.shape[1] :].tolist())
    print(json.dumps(results))


if __name__ == "__main__":
    {"export": export, "generate": generate}[sys.argv[1]](*sys.argv[2:])
