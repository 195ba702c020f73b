"""The one ServerApp. Every engine runs this, and only carries its messages."""

import logging
import shlex
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedalign.config import Config, ConfigSource, load_config
from fedalign.config.ignored import warn_of_ignored
from fedalign.config.loading import parse_config
from fedalign.errors import InputError
from fedalign.runs.experiment import Experiment
from fedalign.runs.folder import RunFolder
from fedalign.runs.migrations.faults import check_extendable
from fedalign.runs.record import CHECKPOINT_FILE, MODEL_FILE, STATE_FOLDER
from fedalign.runs.resuming import place_run
from fedalign.simulation.exchange import Exchange
from fedalign.simulation.progress import RoundProgress
from fedalign.simulation.server import Server
from fedalign.strategies.updates import Update
from fedalign.training.hardware import prepare_process, single_threaded

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    request: dict[str, Any] = dict(context.run_config)
    (source, overrides), resume = _requested(request), bool(request.get("resume"))
    config, out = place_run(source, overrides, request.get("out") or None, resume=resume)
    if "resolved" not in request:
        warn_of_ignored(config, source, overrides)
        logging.getLogger("flwr").info("Run folder: %s", out.resolve())
    with single_threaded():
        if resume:
            check_extendable(out, config)
        experiment = Experiment(config)
        server = Server(experiment, resumes=resume and _has_rounds(out))
        Experiment.set_resident(experiment)
        try:
            options = {"resume": resume, "allow_changed_code": bool(request.get("allow-changed-code"))}
            start = partial(server.start, out / STATE_FOLDER)
            with RunFolder(
                out, experiment, server.parameter_count, start=start, check_resume=server.check_resume, **options
            ) as folder:
                _play(server, grid, folder, show_progress=request.get("progress", True))
        finally:
            # A traceback may outlive the run, and must not keep its lanes on the GPU.
            experiment.workbench = None
            Experiment.set_resident(None)


def requested_config(request: dict[str, Any]) -> Config:
    """The config that the run config `request` asks for."""
    return load_config(*_requested(request))


def _has_rounds(folder: Path) -> bool:
    return (folder / CHECKPOINT_FILE).exists() or (folder / MODEL_FILE).exists()


def _requested(request: dict[str, Any]) -> tuple[ConfigSource, list[str]]:
    """`fedalign run` passes a whole config; `flwr run` names one and changes it."""
    if "resolved" in request:
        return parse_config(request["resolved"]), []
    try:
        overrides = shlex.split(request.get("set", ""))
    except ValueError as error:
        raise InputError(f"set={request['set']!r} cannot be split into KEY=VALUE words: {error}") from None
    overrides += [f"strategy.name={request['strategy']}"] if request.get("strategy") else []
    return request.get("experiment") or "quickstart", overrides


def _play(server: Server, grid: Grid, folder: RunFolder, *, show_progress: bool) -> None:
    config = server.config
    if folder.already_complete:
        return
    # The server has taken the checkpoint up, so its tensors can go.
    folder.resume_point()
    if server.finished_rounds == config.rounds:
        return
    prepare_process(torch.device("cpu"))
    exchange = Exchange(grid, server.experiment)
    saved_at = time.monotonic()
    with RoundProgress(server.finished_rounds, config.rounds, shown=show_progress) as progress:

        def on_update(update: Update) -> None:
            current = server.strategy.round
            if config.output.keep_clients and current.number == config.rounds:
                trained, digest = server.backbone._trained_part(update.state, current.start)
                folder.save_client(update.client, trained, first=current.accepted == 1, backbone=digest)
            progress.within_round(current.accepted / (len(current.cohort) + 1))

        folder.begin_training()
        while server.finished_rounds < config.rounds:
            exchange.begin_round()
            line = server.play_round(exchange, on_update)
            folder.note_hardware(server.client_hardware.figures())
            folder.log(line)
            if line["round"] == config.rounds or time.monotonic() - saved_at >= config.output.checkpoint_seconds:
                # A backbone is large, so a model that has one is written only at the end.
                is_due = line["round"] == config.rounds or not server.backbone.tensors
                folder.save(server.model if is_due else None, server.checkpoint(), server.backbone)
                server.checkpoint_written()
                saved_at = time.monotonic()
            progress.round_done(line)
