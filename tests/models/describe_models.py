"""A program that prints what the `transformers` on its path makes of some models' folders, as JSON."""

import json
import sys
from pathlib import Path

import torch
import transformers

TEXT = "What does the Miller's wheel turn, in 1850? " * 4


def describe(folder):
    from sentence_transformers import SentenceTransformer

    if Path(folder, "modules.json").exists():
        return {
            "output": SentenceTransformer(folder).float().encode_query([TEXT, "Flour."]).flatten().tolist()
        }
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": TEXT}], tokenize=False)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    dtype = str(model.dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return {"ids": ids.tolist(), "dtype": dtype, "output": model(ids).logits[0, -1, :50].tolist()}


if __name__ == "__main__":
    print(json.dumps([transformers.__version__, *map(describe, sys.argv[1:])]))
