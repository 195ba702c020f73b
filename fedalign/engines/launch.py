"""Start a run on the engine that its config names."""

import os

import torch

from fedalign.config import Config, ConfigSource, Overrides, dump_config
from fedalign.config.ignored import warn_of_ignored
from fedalign.config.loading import read_overrides
from fedalign.engines.local import run_local
from fedalign.experiment import Experiment
from fedalign.hardware import resolve_device, single_threaded, worker_count
from fedalign.plugins import forget_edited_plugins
from fedalign.runs.record import Run, load_run
from fedalign.runs.resuming import check_folder, place_run
from fedalign.server.app import _has_rounds
from fedalign.server.rounds import Server


def run(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = False,
    allow_changed_code: bool = False,
) -> Run:
    """Run an experiment and return its folder's contents.

    Args:
        config: A TOML file, a ready experiment's name, a run folder, a mapping or a `Config`.
        overrides: "key=value" strings, or a mapping from dotted keys.
        out: The folder to write; by default one under `runs/`. An existing run is never overwritten.
        resume: Carry on the run in `out`, if there is one; without `out`, the run whose folder is `config`.
        progress: Show the rounds and the time left on standard error.
        allow_changed_code: Resume even though code that the config names has been edited. The summary records it.

    Raises:
        InputError: A setting or file is wrong; nothing was trained.
        RunError: The run failed. `DivergedError` is one kind.
    """
    overrides = read_overrides(overrides)
    forget_edited_plugins()
    settings, folder = place_run(config, overrides, out, resume=resume)
    folder = folder.resolve()
    check_folder(folder, settings, resume=resume)
    warn_of_ignored(settings, config, overrides)
    device = _device(settings)
    workers = worker_count(settings, device)
    request = {"resolved": dump_config(settings), "out": str(folder), "resume": resume, "progress": progress}
    request["allow-changed-code"] = allow_changed_code
    if settings.engine.name == "local":
        run_local(request, workers, device)
    else:
        from fedalign.engines.flower import run_flower

        # Bad input is refused before Ray starts, and any download happens here.
        experiment = check(settings, resumes=resume and _has_rounds(folder))
        request["resolved"] = dump_config(experiment.config)
        gpus = torch.cuda.device_count() if device.type == "cuda" else 0
        run_flower(request, len(experiment.federation.client_sizes(0)), max(1, workers), gpus)
    return load_run(folder)


def check(config: Config, *, resumes: bool = False) -> Experiment:
    """Make every check of `config` that comes before training, or with `resumes` before a later round."""
    _device(config)
    with single_threaded():
        experiment = Experiment(config)
        Server(experiment, resumes=resumes)
    return experiment


def _device(config: Config) -> torch.device:
    """A Ray cluster's cards are counted once it is joined; this machine needs none."""
    on_cluster = config.engine.name == "flower" and "RAY_ADDRESS" in os.environ
    return resolve_device("cpu" if on_cluster else config.engine.device)
