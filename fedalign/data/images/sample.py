"""The Fashion-MNIST sample inside the package. It is JSON because a Flower app bundle drops binary files."""

import base64
import json
import zlib
from pathlib import Path

import numpy as np

from fedalign.data.readers.base import Chunk, Decoded

SAMPLE = Path(__file__).resolve().parent.parent / "sample" / "fashion-mnist.json"


def read_sample() -> Decoded:
    sample = json.loads(SAMPLE.read_bytes())

    def unpack(split: str) -> list[Chunk]:
        images, labels = (
            np.frombuffer(zlib.decompress(base64.b64decode(sample[split][key])), np.uint8)
            for key in ("images", "labels")
        )
        return [Chunk(images.reshape(-1, 28, 28, 1), labels, str(SAMPLE))]

    return Decoded(sample["classes"], unpack("train"), unpack("test"))
