"""The one ServerApp. Every engine runs this, and only carries its messages."""

import logging
import shlex
import time
from pathlib import Path
from typing import Any

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedalign.config import Config, load_config
from fedalign.config.loading import parse_config
from fedalign.errors import InputError
from fedalign.experiment import Experiment
from fedalign.hardware import prepare_process, single_threaded
from fedalign.runs.resuming import default_folder
from fedalign.server.exchange import Exchange
from fedalign.server.folder import RunFolder
from fedalign.server.progress import RoundProgress
from fedalign.server.rounds import Server
from fedalign.strategies.updates import Update

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    request: dict[str, Any] = dict(context.run_config)
    config, resume = requested_config(request), bool(request.get("resume"))
    out = Path(request["out"]).expanduser() if request.get("out") else default_folder(config, resume=resume)
    if "resolved" not in request:
        logging.getLogger("flwr").info("Run folder: %s", out.resolve())
    with single_threaded():
        experiment = Experiment(config)
        server = Server(experiment)
        Experiment.set_resident(experiment)
        try:
            options = {"resume": resume, "allow_changed_code": bool(request.get("allow-changed-code"))}
            with RunFolder(out, experiment, server.parameter_count, **options) as folder:
                _play(server, grid, folder, show_progress=request.get("progress", True))
        finally:
            Experiment.set_resident(None)


def requested_config(request: dict[str, Any]) -> Config:
    """`fedalign run` passes a whole config; `flwr run` names one and changes it."""
    if "resolved" in request:
        return parse_config(request["resolved"])
    try:
        overrides = shlex.split(request.get("set", ""))
    except ValueError as error:
        raise InputError(f"set={request['set']!r} cannot be split into KEY=VALUE words: {error}") from None
    overrides += [f"strategy.name={request['strategy']}"] if request.get("strategy") else []
    return load_config(request.get("experiment") or "quickstart", overrides)


def _play(server: Server, grid: Grid, folder: RunFolder, *, show_progress: bool) -> None:
    config = server.config
    if checkpoint := folder.resume_point():
        server.restore(checkpoint)
    if folder.already_complete or server.finished_rounds == config.rounds:
        return
    prepare_process(torch.device("cpu"))
    exchange = Exchange(grid, server.experiment)
    saved_at = time.monotonic()
    with RoundProgress(server.finished_rounds, config.rounds, shown=show_progress) as progress:

        def on_update(update: Update) -> None:
            current = server.strategy.round
            if config.output.keep_clients and current.number == config.rounds:
                folder.save_client(update.client, update.state, first=current.accepted == 1)
            progress.within_round(current.accepted / (len(current.cohort) + 1))

        folder.begin_training()
        while server.finished_rounds < config.rounds:
            line = server.play_round(exchange, on_update)
            folder.note_hardware(server.client_hardware.figures())
            folder.log(line)
            if line["round"] == config.rounds or time.monotonic() - saved_at >= config.output.checkpoint_seconds:
                folder.save(server.model, server.checkpoint())
                saved_at = time.monotonic()
            progress.round_done(line)
