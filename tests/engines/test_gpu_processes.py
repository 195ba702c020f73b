"""A real GPU used from other processes: a run's workers, and a comparison's warm process."""

import pytest
import torch

from fedalign.comparison import compare
from tests import toys

pytestmark = pytest.mark.cuda
ON_GPU = {"engine.device": "cuda", "engine.workers": "auto", "strategy.name": "fedpnu", "rounds": 2}


def test_workers_that_share_a_gpu_agree_with_one_process(tmp_path):
    alone, shared = toys.run(tmp_path / "a", ON_GPU), toys.run(tmp_path / "b", ON_GPU, {"engine.workers": 2})
    assert (shared.summary["hardware"]["device"], shared.summary["hardware"]["captured"]) == ("cuda", True)
    # With workers the server sums on the CPU.
    torch.testing.assert_close(toys.weights(shared), toys.weights(alone), rtol=1e-4, atol=1e-5)


def test_a_comparisons_cells_give_the_bytes_of_single_runs(tmp_path):
    compare(toys.config(ON_GPU, toys.DEMANDING), vary={"client.lr": [0.01, 0.02]}, seeds=1, out=tmp_path / "cells")
    singles = [toys.run(tmp_path / str(lr), ON_GPU, toys.DEMANDING, {"client.lr": lr}) for lr in (0.01, 0.02)]
    cells = (tmp_path / "cells" / "cells").glob("*/model.safetensors")
    assert {cell.read_bytes() for cell in cells} == {single.model_path.read_bytes() for single in singles}
