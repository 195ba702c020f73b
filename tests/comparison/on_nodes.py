"""A plug-in through which the cluster's tests see and steer what a node does."""

import os
import time
from pathlib import Path

from fedalign.comparison.cluster import node
from fedalign.methods import LocalMethod

if os.environ.get("CUDA_VISIBLE_DEVICES") == "98,99":
    # The GPUs that the tests' head claims pass the check, and a cell then trains on the CPU.
    node._finds_gpu = lambda: True


class Pauses(LocalMethod):
    """In round 2, notes its process and GPU in the relative folder `$FEDALIGN_TEST`, and waits while it has "pause"."""

    def begin(self, client):
        if client.round == 2 and "FEDALIGN_TEST" in os.environ:
            folder = Path(os.environ["FEDALIGN_TEST"])
            (folder / f"pid-{os.getpid()}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
            while (folder / "pause").exists():
                time.sleep(0.05)
