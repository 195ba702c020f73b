"""Small tables, written as users have them."""

import csv

import numpy as np

BASE = {
    "data.name": "table",
    "partition.name": "natural",
    "partition.clients": 20,  # the default, which natural clients leave unused
    "client.lr": 0.05,
}


def write_csv(path, columns, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def patients(count=160, seed=0):
    """Columns in very different units. The class `label` depends on the smallest, and the number `cost` on all."""
    rng = np.random.default_rng(seed)
    dose, income = rng.normal(0.005, 0.001, count).round(6), rng.normal(50_000, 9_000, count).round()
    ward = rng.choice(["east", "west"], count)
    cost = 300_000 + 2e7 * (dose - 0.005) + (income - 50_000) + 10_000 * (ward == "east") + rng.normal(0, 500, count)
    columns = {"client": np.arange(count) % 4, "dose": dose, "income": income, "ward": ward}
    columns |= {"label": np.where(dose > 0.005, "high", "low"), "cost": cost.round(2)}
    return {name: values.tolist() for name, values in columns.items()}


def classification(folder):
    """Settings to lay over `toys.BASE`."""
    return BASE | {"data.root": str(write_csv(folder / "patients.csv", patients())), "data.ignore_columns": "cost"}


def regression(folder):
    changes = {"data.task": "regression", "data.label_column": "cost", "data.ignore_columns": "label"}
    return classification(folder) | changes
