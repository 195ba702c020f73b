"""Start a run on the engine that its config names."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedalign.config import Config, ConfigSource, Overrides, dump_config
from fedalign.config.ignored import check_ignored
from fedalign.errors import InputError
from fedalign.methods import LocalMethod
from fedalign.runs.experiment import Experiment
from fedalign.runs.plugins import forget_edited_plugins
from fedalign.runs.resuming import check_folder, has_rounds, place_run
from fedalign.simulation.app import ON_ROUND, OnRound
from fedalign.simulation.engines.local import run_local
from fedalign.simulation.object_factories import check_objects
from fedalign.simulation.object_paths import take_objects
from fedalign.simulation.result import Run, load_run
from fedalign.simulation.server import Server
from fedalign.training.hardware import resolve_device, single_threaded, worker_count
from fedalign.util.objects import lending


def run(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = False,
    allow_changed_code: bool = False,
    model: nn.Module | Callable[..., nn.Module] | None = None,
    data: tuple[Any, Any] | Callable[..., Any] | None = None,
    methods: Sequence[LocalMethod | type[LocalMethod] | str] = (),
    on_round: OnRound | None = None,
) -> Run:
    """Run an experiment and return its folder's contents.

    Args:
        config: A TOML file, a ready experiment's name, a run folder, a mapping or a `Config`.
        overrides: "key=value" strings, or a mapping from dotted keys.
        out: The folder to write; by default one under `runs/`. An existing run is never overwritten.
        resume: Carry on the run in `out`, if there is one; without `out`, the run whose folder is `config`.
        progress: Show the rounds and the time left on standard error.
        allow_changed_code: Resume even though your code or the first weights have changed. The summary records it.
        model: In place of `model.name`: a function that makes the model, or a module whose weights to start from.
        data: In place of `data.name`: a training and a test Dataset of (input, label) pairs.
        methods: Local methods to run after those that the config names.
        on_round: Is called in this process with each round's line of metrics. If it returns True, the run ends there
            as completed, and a resume would carry it on. If it raises, the run fails, and `run` raises that error.

    A folder cannot hold `model`, `data` or `methods`, so a resume needs the same ones again. In a mapping, any key
    that takes an import path also takes the class or function itself.

    Raises:
        InputError: A setting or file is wrong; nothing was trained.
        RunError: The run failed. `DivergedError` is one kind.
    """
    if not (on_round is None or callable(on_round)):
        raise InputError(f"on_round should be a function of a round's metrics, not a {type(on_round).__name__}")
    taken = take_objects(config, overrides, model=model, data=data, methods=methods)
    options = {"resume": resume, "progress": progress, "allow_changed_code": allow_changed_code}
    token = ON_ROUND.set(on_round)
    try:
        with lending(taken.objects):
            return replace(load_run(_run(taken.config, taken.overrides, out, **options)), _objects=taken.objects)
    finally:
        ON_ROUND.reset(token)


def _run(
    config: ConfigSource,
    overrides: dict[str, Any],
    out: str | os.PathLike[str] | None,
    *,
    resume: bool,
    progress: bool,
    allow_changed_code: bool,
) -> Path:
    forget_edited_plugins()
    settings, folder = place_run(config, overrides, out, resume=resume)
    folder = folder.resolve()
    check_folder(folder, settings, resume=resume)
    check_ignored(settings, config, overrides)
    check_objects(settings)
    device = _device(settings)
    workers = worker_count(settings, device)
    request = {"resolved": dump_config(settings), "out": str(folder), "resume": resume, "progress": progress}
    request["allow-changed-code"] = allow_changed_code
    if settings.engine.name == "local":
        run_local(request, workers, device)
    else:
        from fedalign.simulation.engines.flower import run_flower

        # Bad input is refused before Ray starts, and any download happens here.
        experiment = check(settings, resumes=resume and has_rounds(folder))
        request |= {"resolved": dump_config(experiment.config), "plugin-globals": json.dumps(experiment.plugin_globals)}
        gpus = torch.cuda.device_count() if device.type == "cuda" else 0
        run_flower(request, len(experiment.federation.client_sizes(0)), max(1, workers), gpus, ON_ROUND.get())
    return folder


def check(config: Config, *, resumes: bool = False) -> Experiment:
    """Make every check of `config` that comes before training, or with `resumes` before a later round."""
    _device(config)
    with single_threaded():
        experiment = Experiment(config)
        Server(experiment, resumes=resumes)
    return experiment


def _device(config: Config) -> torch.device:
    """The device that this machine must have. A Ray cluster's GPUs are counted only once it is joined."""
    on_cluster = config.engine.name == "flower" and "RAY_ADDRESS" in os.environ
    return resolve_device("cpu" if on_cluster else config.engine.device)
