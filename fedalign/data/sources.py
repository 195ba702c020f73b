"""Find a data set's files."""

import os
from pathlib import Path

from fedalign.config.data import DataSettings
from fedalign.data.readers.base import Chunk, Decoded, Source
from fedalign.errors import InputError


def find_source(settings: DataSettings) -> Source:
    from fedalign.data.readers.pickles import load_plain

    import numpy as np

    name = settings.name
    if name == "fashion-mnist-sample":
        from fedalign.data.readers.sample import SAMPLE, read_sample

        return Source(name, str(SAMPLE), None, [SAMPLE], read_sample)
    root = Path(settings.root or os.environ.get("FEDALIGN_DATA", ".")).expanduser().resolve()
    folder = root / {"cifar10": "cifar-10-batches-py", "mnist": "MNIST/raw"}.get(name, "")
    if name not in ("cifar10", "mnist", "npz") or not folder.exists():
        raise InputError(f"data.root: no {name} in {root}")

    def read() -> Decoded:
        if name == "npz":
            z = np.load(folder)
            a, b = (
                [Chunk(np.atleast_3d(z[f"x_{s}"].T).T.reshape(*z[f"x_{s}"].shape[:3], -1), z[f"y_{s}"], s)]
                for s in ("train", "test")
            )
            return Decoded(None, a, b)
        if name == "mnist":
            a, b = (
                [
                    Chunk(
                        np.fromfile(folder / f"{s}-images-idx3-ubyte", "u1")[16:].reshape(-1, 28, 28, 1),
                        np.fromfile(folder / f"{s}-labels-idx1-ubyte", "u1")[8:],
                        s,
                    )
                ]
                for s in ("train", "t10k")
            )
            return Decoded(None, a, b)

        def batch(file: str) -> Chunk:
            d = load_plain((folder / file).read_bytes(), str(folder))
            return Chunk(d["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), np.array(d["labels"]), file)

        names = load_plain((folder / "batches.meta").read_bytes(), str(folder))["label_names"]
        return Decoded(names, (batch(f"data_batch_{k}") for k in range(1, 6)), [batch("test_batch")])

    return Source(name, str(folder), str(root), sorted(folder.iterdir()) if folder.is_dir() else [folder], read)
