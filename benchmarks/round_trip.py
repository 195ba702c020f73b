"""Fine-tune two real models with LoRA under FedPFN, export them, and have plain peft repeat the logged losses.

DistilBERT learns the section of a Debian package from its description, so this needs `apt-cache` with its lists.
SmolLM2 learns Tiny Shakespeare, and then writes from its merged export. Both are downloaded from Hugging Face.
"""

import argparse
import csv
import random
import re
import subprocess
import zlib
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import fedalign
from benchmarks.command import FEDALIGN
from benchmarks.results import heading, markdown_table, new_results
from fedalign.runs.experiment import Experiment

SHARED = {"model.name": "huggingface", "model.lora_rank": 8, "strategy.name": "fedpfn", "client.optimizer": "adam"}
SHARED |= {"barrier.pairs": 1, "barrier.to_global": 1, "engine.workers": 1}
SECTIONS = {
    "rounds": 4,
    "data": {"name": "table", "text_column": "text", "context": 16, "test_share": 0.2},
    "partition.name": "natural",
    "model.pretrained": "distilbert/distilbert-base-uncased",
    "client": {"epochs": 1, "batch_size": 16, "lr": 0.001},
    "barrier": {"points": 5, "examples": 80, "calibration_examples": 80},
}
PLAYS = {
    "rounds": 3,
    "data": {"name": "shakespeare", "context": 64, "test_size": 16},
    "partition": {"name": "iid", "clients": 3},
    "model": {"pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora_layers": ["q_proj", "v_proj"]},
    "client": {"steps": 5, "batch_size": 2, "lr": 0.002},
    "barrier": {"points": 3, "examples": 8},
}
TOLERANCE = 1e-4


def packages() -> list[tuple[str, str, str]]:
    """200 rows of (client, text, label) for each of four sections. A client is a quarter of the maintainers."""
    listing = subprocess.run(["apt-cache", "dumpavail"], capture_output=True, text=True, check=True).stdout
    sections: dict[str, dict[str, tuple[str, str, str]]] = {name: {} for name in ("games", "sound", "fonts", "net")}
    for entry in listing.split("\n\n"):
        fields = dict(re.findall(r"^(\w+): (.*)$", entry, re.MULTILINE))
        if (section := fields.get("Section")) in sections:
            # Packages of one source have nearly the same description.
            source = fields.get("Source", fields["Package"]).split()[0]
            client = f"team-{zlib.crc32(fields['Maintainer'].encode()) % 4}"
            sections[section].setdefault(source, (client, fields["Description"], section))
    rng = random.Random(0)
    return [row for found in sections.values() for row in rng.sample(sorted(found.values()), 200)]


def exported(run: Any, name: str, *flags: str) -> Path:
    subprocess.run([*FEDALIGN, "export", run.path, "--out", run.path / name, *flags], check=True)
    return run.path / name


def classifier(out: Path) -> tuple[Any, float]:
    with (out / "packages.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("client", "text", "label"), *(rows := packages())])
    run = fedalign.run(SECTIONS, SHARED | {"data.root": str(out / "packages.csv")}, out=out / "sections")
    _, texts, labels = zip(*(rows[row] for row in Experiment(run.config).data.examples("test").rows), strict=True)
    folder = exported(run, "adapter")
    config = transformers.AutoConfig.from_pretrained(folder / "base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(run.config.model.pretrained, config=config)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        texts, padding=True, truncation=True, return_tensors="pt"
    )
    inputs["labels"] = torch.tensor([config.label2id[label] for label in labels])
    with torch.no_grad():
        return run, peft.PeftModel.from_pretrained(base, folder)(**inputs).loss.item()


def language_model(out: Path) -> tuple[Any, float]:
    run = fedalign.run(PLAYS, SHARED, out=out / "plays")
    [(inputs, targets)] = Experiment(run.config).data.batches("test", 16)
    ids = torch.cat([inputs[:, :1], targets], dim=1)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(exported(run, "adapter"), dtype=torch.float32)
    write = transformers.pipeline("text-generation", str(exported(run, "merged", "--merge")))
    print(write("ROMEO:\nWhat light", max_new_tokens=30, do_sample=False)[0]["generated_text"])
    with torch.no_grad():
        with model.disable_adapter():
            print(f"Perplexity without the adapter: {model(ids.clamp(min=0), labels=ids).loss.exp():.1f}")
        return run, model(ids.clamp(min=0), labels=ids).loss.item()


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.round_trip", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/benchmarks/round-trip"), help="a new folder for the runs"
    )
    out, results = parser.parse_args().out, new_results("benchmarks.round_trip")
    out.mkdir(parents=True)
    found = [
        (run.config.model.pretrained, run.metrics[-1], loss) for run, loss in (classifier(out), language_model(out))
    ]
    header = ("Model", "Accuracy", "Barrier between clients", "Logged loss", "peft's loss")
    rows = [
        [name, f"{100 * line['accuracy']:.1f}", f"{line['barrier']['pairs']['loss']:.3f}"]
        + [f"{value:.6f}" for value in (line["loss"], loss)]
        for name, line, loss in found
    ]
    print(heading(results), markdown_table(header, rows), sep="\n\n")
    return int(any(abs(line["loss"] - loss) > TOLERANCE for _, line, loss in found))


if __name__ == "__main__":
    raise SystemExit(main())
