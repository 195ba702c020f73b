import sys

import pytest
import torch

from fedalign.comparison import compare
from fedalign.comparison.tables import make_tables
from fedalign.data import load_data
from fedalign.errors import DivergedError
from tests.report.folders import write_run

TINY = {
    "rounds": 5,
    "data": {"name": "fashion-mnist-sample", "train_size": 120, "test_size": 60},
    "partition": {"name": "iid", "clients": 2},
    "model": {"name": "mlp", "width": 8},
    "client": {"epochs": 1},
    "barrier": {"every": 0},
    "engine": {"workers": 2},
}
NOISE = [0.0, 0.004, -0.003]


class Scripted:
    """Runs comparisons in the real pool, with training replaced by `script(config)`: metrics, or None to diverge."""

    def __init__(self, folder, monkeypatch):
        self.out, self._log = folder / "out", folder / "trained"
        self._log.touch()
        self._monkeypatch = monkeypatch
        self.options = {"tune_steps": 0}
        monkeypatch.setattr("fedalign.comparison.launch.write_results", lambda comparison: None)

    def __call__(self, script, config=TINY, overrides=(), **options):
        self.install(script)
        return compare(config, overrides, out=self.out, **self.options | options)

    def install(self, script):
        def run(config, *, out, resume, on_round):
            with self._log.open("a") as log:
                log.write(f"{out.name} {config.engine.workers}\n")
            metrics, fingerprint = script(config), load_data(config.data).fingerprint
            if metrics is None:
                write_run(out, config, status="diverged", error="round 2 is not finite", data_fingerprint=fingerprint)
                raise DivergedError
            # With so many classes, no scripted accuracy is a guess's.
            write_run(out, config, metrics, counts=[[1] * 1000], data_fingerprint=fingerprint, test_examples=1000)

        self._monkeypatch.setattr("fedalign.simulation.launch.run", run)

    def trained(self):
        """Each training so far, as [cell, workers]."""
        return [line.split() for line in self._log.read_text().splitlines()]


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    if sys.platform != "linux" or torch.cuda.is_available():
        pytest.skip("a script reaches the workers only through fork")
    return Scripted(tmp_path, monkeypatch)


@pytest.fixture
def unchecked(monkeypatch):
    """Skips the checks before training, whose models take most of a scripted comparison's time."""
    monkeypatch.setattr("fedalign.simulation.launch.check", lambda config: None)


@pytest.fixture
def searching(scripted, unchecked):
    """`scripted`, with tuning that takes its usual steps."""
    scripted.options = {}
    return scripted


def flat(accuracy, **others):
    return [{"accuracy": accuracy} | others] * 5


def table(comparison, title):
    """The rows of the table with that title, by their first cell."""
    [found] = [one for one in make_tables(comparison) if one.title == title]
    return {row[0]: dict(zip(found.header, row, strict=True)) for row in found.rows}
