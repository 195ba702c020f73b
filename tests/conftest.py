import gc
import os

import pytest
import torch
from hypothesis import settings

import fedalign  # noqa: F401  (switches Flower's calls home off before any test imports flwr)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "offline"}
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_ERROR_REPORTING": "false"}


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's data and cache folders."""
    os.environ["FEDALIGN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["FEDALIGN_DATA"] = str(tmp_path_factory.mktemp("data"))
    for name in ("HF_HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp(name))


@pytest.fixture
def simulated(monkeypatch, request):
    """A simulated GPU. A test must leave it on its default stream, and drop no graph that may still be running."""
    from fedalign.methods import wasserstein
    from fedalign.util.kernels import restoring_kernels
    from tests.training import simulated_card

    if "lora" in request.node.name:
        # Its annotations need the real CUDA classes.
        pytest.importorskip("peft")
    monkeypatch.setattr(wasserstein, "_sorts_in_numpy", lambda values: False)
    with restoring_kernels(), simulated_card.install(monkeypatch) as card:
        yield card
    assert card.order.current is card.order.default
    assert not card.dropped_running


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.cuda)])
def card(request):
    """The simulated GPU, and then None for a real one."""
    return request.getfixturevalue("simulated") if request.param == "simulated" else None


def pytest_collection_finish():
    # Each collection of garbage would otherwise walk every imported library, which takes half a second.
    gc.collect()
    gc.freeze()
    # The libraries that tests import later are large too, so collect less often.
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs cuda")


@pytest.fixture
def undrawn(monkeypatch):
    """Skip drawing, which takes most of a small comparison's time."""
    from fedalign.report.chart import Chart

    monkeypatch.setattr(Chart, "svg", lambda chart: b"")
    monkeypatch.setattr(Chart, "write_pdf", lambda chart, path: None)
