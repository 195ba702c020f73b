"""Compute a run's test loss with transformers alone, from the model that `fedalign export --merge` wrote.

    python check_loss.py runs/gsm8k gsm8k-model

Each row goes through the model by itself, with no padding. fedalign is asked only which rows it scored.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedalign
from fedalign.data import load_data


def main(run_folder: str, export: str) -> None:
    run = fedalign.load_run(run_folder)
    lines = Path(run.config.data.root, "test.jsonl").read_text(encoding="utf-8").splitlines()
    data = load_data(run.config.data.model_copy(update={"tokenizer": export}))
    rows = [json.loads(lines[row]) for row in data.examples("test").rows]
    model, tokeniser = AutoModelForCausalLM.from_pretrained(export), AutoTokenizer.from_pretrained(export)
    total = count = 0
    for row in rows:
        turns = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        prompt = tokeniser.apply_chat_template(turns[:1], add_generation_prompt=True).input_ids
        # The template's last token is a line break after the end of the turn, which the model never writes.
        ids = tokeniser.apply_chat_template(turns, return_tensors="pt").input_ids[:, :-1]
        labels = ids.clone()
        labels[:, : len(prompt)] = -100
        with torch.no_grad():
            total += model(input_ids=ids, labels=labels).loss.item() * (ids.shape[1] - len(prompt))
        count += ids.shape[1] - len(prompt)
    print(f"transformers: {total / count:.6f}\nlogged: {run.metrics[-1]['loss']:.6f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
