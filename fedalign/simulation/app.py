"""The one ServerApp, with its progress bar. Every engine runs this app, and only carries its messages."""

import copy
import json
import logging
import shlex
import time
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedalign.config import Config, ConfigSource, load_config
from fedalign.config.ignored import check_ignored
from fedalign.config.loading import parse_config
from fedalign.errors import InputError
from fedalign.runs.experiment import Experiment
from fedalign.runs.folder import RunFolder
from fedalign.runs.identity import Fingerprints
from fedalign.runs.metrics import Metric, lookup, main_score
from fedalign.runs.migrations.faults import check_extendable
from fedalign.runs.plugins import check_globals
from fedalign.runs.record import REPORT_FILE, STATE_FOLDER, read_run
from fedalign.runs.resuming import has_rounds, place_run, settle_kernels
from fedalign.simulation.baseline import guessing_scores
from fedalign.simulation.exchange import Exchange
from fedalign.simulation.server import Server
from fedalign.strategies.updates import Update
from fedalign.training.hardware import prepare_process, single_threaded
from fedalign.training.metric_choices import with_directions
from fedalign.util.progress import Bar

_LOG_SECONDS = 5.0

PROGRESS_STREAM: TextIO | None = None
"""Where to draw, if not on standard error."""
OnRound = Callable[[dict[str, Any]], object]
ON_ROUND: ContextVar[OnRound | None] = ContextVar("on_round", default=None)
"""The `on_round` of `fedalign.run`, which Flower's run config cannot carry."""
app = ServerApp()


class RoundProgress(Bar):
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self, done: int, rounds: int, score: Metric, *, shown: bool) -> None:
        super().__init__("starting", rounds, done, shown=shown, file=PROGRESS_STREAM)
        self._first, self._done, self._rounds, self._metric = done, done, rounds, score
        self._began, self._logged, self._score = time.monotonic(), 0.0, ""

    def within_round(self, share: float) -> None:
        self.update(self._done + share)

    def round_done(self, line: dict[str, Any]) -> None:
        self._done, now = line["round"], time.monotonic()
        if (score := self._metric).path in line:
            self._score = f"{score.noun} {score.format.text(lookup(line, score.path))}, "
        status = f"round {self._done}/{self._rounds}: {self._score}"
        self.update(self._done, label=status.rstrip(":, "))
        if not self.is_live and (self._done == self._rounds or now - self._logged >= _LOG_SECONDS):
            left = (now - self._began) * (self._rounds - self._done) / (self._done - self._first)
            self.say(f"{status}{timedelta(seconds=round(left))} left")
            self._logged = now


@app.main()
def main(grid: Grid, context: Context) -> None:
    request: dict[str, Any] = dict(context.run_config)
    (source, overrides), resume = _requested(request), bool(request.get("resume"))
    config, out = place_run(source, overrides, request.get("out") or None, resume=resume)
    if "resolved" not in request:
        check_ignored(config, source, overrides)
        config = with_directions(config)
        logging.getLogger("flwr").info("Run folder: %s", out.resolve())
    with single_threaded():
        experiment = Experiment(config)
        check_globals(json.loads(request.get("plugin-globals", "{}")), config)
        if resume:
            check_extendable(out, experiment)
        fingerprints = Fingerprints()
        fingerprints.use_data(experiment.config, experiment.data)
        # Before the server builds its model, so that two large models are never in memory together.
        fingerprints.pretrained(experiment.config)
        server = Server(experiment, resumes=resume and has_rounds(out))
        settle_kernels(out, experiment, resume=resume)
        folder = RunFolder(
            out,
            experiment,
            fingerprints,
            parameters=server.parameter_count,
            backbone=server.backbone,
            resume=resume,
            allow_changed_code=bool(request.get("allow-changed-code")),
            start=partial(server.start, out / STATE_FOLDER),
            check_resume=server.check_resume,
            write_report=_write_report,
        )
        Experiment.set_resident(experiment)
        try:
            with folder:
                _play(server, grid, folder, show_progress=request.get("progress", True))
        finally:
            # A traceback may outlive the run, and must not keep its lanes on the GPU.
            experiment.workbench = None
            Experiment.set_resident(None)


def requested_config(request: dict[str, Any]) -> Config:
    """The config that the run config `request` asks for."""
    return load_config(*_requested(request))


def _write_report(folder: Path) -> None:
    # Imported late: Matplotlib is slow to import, and not every run writes a report.
    from fedalign.report import write_run_report

    write_run_report([read_run(folder)], folder / REPORT_FILE)


def _requested(request: dict[str, Any]) -> tuple[ConfigSource, list[str]]:
    """The source and the overrides of a run's config. `fedalign run` passes a whole config, and `flwr run` a name."""
    if "resolved" in request:
        return parse_config(request["resolved"]), []
    try:
        overrides = shlex.split(request.get("set", ""))
    except ValueError as error:
        raise InputError(f"the run config's `set` cannot be split into KEY=VALUE words: {error}") from None
    overrides += [f"strategy.name={request['strategy']}"] if request.get("strategy") else []
    return request.get("experiment") or "quickstart", overrides


def asks_to_stop(answer: object) -> bool:
    """Whether `on_round` returned True. Any other value, such as the count that a `write` returns, goes on."""
    return isinstance(answer, bool | np.bool_) and bool(answer)


def _play(server: Server, grid: Grid, folder: RunFolder, *, show_progress: bool) -> None:
    config, best, on_round = server.config, folder.best, ON_ROUND.get()
    if folder.already_complete:
        return
    folder.note(_task_facts(server))
    if server.finished_rounds == config.rounds or best.is_out_of_patience:
        return
    prepare_process(torch.device("cpu"))
    exchange = Exchange(grid, server.experiment)
    saved_at, is_last = time.monotonic(), False
    with RoundProgress(server.finished_rounds, config.rounds, main_score(config), shown=show_progress) as progress:

        def on_update(update: Update) -> None:
            current = server.strategy.round
            may_end = current.number == config.rounds or best.is_last_chance(current.number) or on_round
            if config.output.keep_clients and may_end:
                trained, digest = server.backbone.trained_part(update.state, current.start)
                folder.save_client(update.client, trained, first=current.accepted == 1, backbone=digest)
            progress.within_round(current.accepted / (len(current.cohort) + 1))

        folder.begin_training()
        while not is_last:
            exchange.begin_round()
            line = server.play_round(exchange, on_update, best.is_last_chance(server.finished_rounds + 1))
            folder.note_hardware(server.client_hardware.figures())
            is_last = line["round"] == config.rounds
            if not is_last and best.ends_with(line):
                is_last, line = True, server.end_early(exchange, line)
            try:
                if on_round and asks_to_stop(on_round(copy.deepcopy(line))) and not is_last:
                    is_last, line = True, server.end_early(exchange, line)
            finally:
                folder.log(line)
            best.keep(server.judged_model)
            if is_last or time.monotonic() - saved_at >= config.output.checkpoint_seconds:
                folder.save(server.checkpoint(), server.model, is_last=is_last)
                server.checkpoint_written()
                saved_at = time.monotonic()
            progress.round_done(line)


def _task_facts(server: Server) -> dict[str, Any]:
    """What a reader needs in order to make sense of the run's scores."""
    experiment, metrics = server.experiment, server.metrics
    facts: dict[str, Any] = {}
    if not server.config.eval.for_tuning and (baseline := guessing_scores(experiment, metrics)):
        facts["baseline"] = baseline
    classes = experiment.federation.class_names(0)
    if metrics.chosen and len(classes) == 2 and server.config.data.task in ("classification", "segmentation"):
        facts["positive_class"] = classes[metrics.positive]
    return facts
