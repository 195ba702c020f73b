import os

import pytest
import torch
from hypothesis import settings

import fedalign  # noqa: F401  (switches Flower's calls home off before any test imports flwr)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's data and cache folders."""
    os.environ["FEDALIGN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["FEDALIGN_DATA"] = str(tmp_path_factory.mktemp("data"))
