"""What each stored run is asked to predict, and the weights that it exports."""

import numpy as np
from safetensors.torch import load_file

import fedalign
from fedalign.cli import build_app

TEXTS = ["the cat sat", "a dog ran on the cat"]


def inputs_for(run):
    data = run.config.data
    if data.name == "folder":
        return "inputs/photos/test"
    if data.name == "text" or str(data.root).endswith("notes.csv"):
        return TEXTS
    if data.name == "table":
        return "inputs/patients.csv"
    if data.name == "npz":
        return np.load("inputs/rows.npz")["x_test"]
    if data.tokens:
        return [[0, 3, 4, 2], [0, 5, 6, 3, 2]]
    side = 6 if data.name == "tests.toys:blobs" else 4
    return np.random.default_rng(0).integers(256, size=(4, 1, side, side), dtype=np.uint8)


def outputs_of(folder, scratch):
    """The run's logits for its inputs, and the tensors of its exported model. Paths start at the working directory."""
    run = fedalign.load_run(folder)
    merge = ["--merge"] if run.config.model.lora_rank else []
    build_app()(["export", str(folder), "--out", str(scratch), *merge], standalone_mode=False)
    exported = {f"export/{name}": tensor for name, tensor in load_file(scratch / "model.safetensors").items()}
    return {"logits": run.predict(inputs_for(run))} | exported
