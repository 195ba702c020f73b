"""The peak memory of `fedalign fuse`, by the number of models."""

import os
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.command import FEDALIGN
from benchmarks.fusion.training import header, row
from fedalign.config import load_config
from fedalign.models import build_model

CONFIG = """
data = { name = "fashion-mnist-sample", train_size = 10, test_size = 10 }
model = { name = "mlp", width = 1000, depth = 25 }
engine = { device = "cpu" }
output = { report = false }
"""


def peak_megabytes(arguments: list[str], folder: Path) -> float:
    process = subprocess.Popen(
        [*FEDALIGN, *arguments], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"fedalign {' '.join(arguments)} failed")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.toml").write_text(CONFIG)
        base = build_model(load_config(folder / "config.toml").model, (1, 28, 28), 10).state_dict()
        save_file(base, folder / "base")
        for index in range(8):
            save_file({key: one + 0.001 * torch.randn_like(one) for key, one in base.items()}, folder / str(index))
        header("Method", "A model, MB", "Peak for 2 models, MB", "For 8")
        for method in ("mean", "ties"):
            options = [
                "--config",
                "config.toml",
                "--method",
                method,
                *([] if method == "mean" else ["--base", "base", "--scale", "1"]),
            ]
            lines = [["fuse", *map(str, range(count)), *options, "--out", f"{method}-{count}"] for count in (2, 8)]
            size = (folder / "base").stat().st_size / 1e6
            row(method, f"{size:.0f}", *(f"{peak_megabytes(line, folder):.0f}" for line in lines))


if __name__ == "__main__":
    main()
