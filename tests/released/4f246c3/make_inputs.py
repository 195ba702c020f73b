"""Make inputs/: those of release fd8f702, and two tables and an array file."""

from pathlib import Path

import numpy as np

from tests import tables
from tests.released.fd8f702 import make_inputs


def write(folder: Path):
    make_inputs.write(folder)
    tables.write_csv(folder / "patients.csv", tables.patients(48))
    texts = ["the cat sat", "a dog ran on", "a cat sat on the cat .", "the dog ran ."] * 6
    tables.write_csv(folder / "notes.csv", {"text": texts, "label": ["cat", "dog"] * 12})
    rows = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32) * np.float32([1, 10, 100])
    labels = (rows[:, 0] > 0).astype(int)
    np.savez(folder / "rows.npz", x_train=rows[:30], y_train=labels[:30], x_test=rows[30:], y_test=labels[30:])
