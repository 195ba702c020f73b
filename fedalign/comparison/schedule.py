"""Train a comparison's cells in a pool of workers: decide which runs next and on how many cores, and show progress."""

import logging
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from multiprocessing.spawn import import_main_path
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from fedalign.comparison.folder import CELLS_FOLDER, CellOutcome, Outcomes, stored_status
from fedalign.comparison.plan import Plan
from fedalign.comparison.tuning import choose
from fedalign.config import Config, load_config
from fedalign.config.ignored import IgnoredSettingWarning
from fedalign.errors import DivergedError, WorkerLostError, explain
from fedalign.report.text import printable
from fedalign.runs.record import METRICS_FILE, SUMMARY_FILE
from fedalign.util.cgroups import core_count
from fedalign.util.formats import duration
from fedalign.util.progress import Bar

if TYPE_CHECKING:
    from fedalign.simulation.engines.pool import WorkerProcess

STOP_SECONDS = 20
"""How long a running cell gets to record that it was stopped."""
_RULED_OUT = "stopped, since another seed diverged"
# No sound model's weights are anywhere near this size.
_HUGE_NORM = 1e8
_warned: set[str] = set()


@dataclass(frozen=True)
class CellJob:
    """A cell to train, into the folder `path`, on so many `cores`."""

    name: str
    config: Config
    path: Path
    cores: int
    plugins: dict[str, str] | None = None
    """The digests of the user's code as the comparison began."""
    plugin_globals: dict[str, str] = field(default_factory=dict)
    """The digests of the globals that this code reads, which a worker that is not forked may see otherwise."""
    script: str | None = field(default_factory=lambda: getattr(sys.modules["__main__"], "__file__", None))
    tuning_seeds: Sequence[str] = ()
    """For a tuning run, its candidate's cells on every tuning seed."""
    warned: frozenset[str] = field(default_factory=lambda: frozenset(_warned))
    """The warnings that the comparison has shown already."""


class _RuledOut(KeyboardInterrupt):
    """Stops a tuning run whose candidate can no longer win."""


class Progress(Bar):
    """A line for each finished run and, in a terminal, a bar that moves with the rounds."""

    def __init__(self, plan: Plan, *, shown: bool) -> None:
        super().__init__("", None, shown=shown)
        self._done = self._total = 0
        self._has_shown_traceback = False
        self._plan = plan

    def say(self, text: str) -> None:
        super().say(printable(text))

    def show_traceback(self, error: str) -> None:
        """Print only the comparison's first traceback. A fault in the user's code usually fails many runs alike."""
        if "\nTraceback" in error and not self._has_shown_traceback:
            self._has_shown_traceback = True
            for line in error.splitlines():
                self.say(line)

    def expect(self, remaining: int) -> None:
        self._total = self._done + remaining

    def finished(self, name: str, outcome: CellOutcome) -> None:
        self._done += 1
        status = _RULED_OUT if outcome.status == "unfinished" else outcome.status
        ending = f"done in {duration(outcome.run.summary.get('seconds'))}" if outcome.run else status
        self.say(f"[{self._done}/{self._total}] {self._label(name)}: {ending}")

    def _label(self, name: str) -> str:
        row, candidate = self._plan.candidate_of(name)
        kind = "tuning " if name in candidate.tuning else ""
        return f"{kind}{row.candidate_label(candidate)}, seed {name.rpartition('seed')[2]}"

    def refresh(self, running: Sequence[CellJob]) -> None:
        if self.is_live:
            self.update(self._done + sum(map(_share_done, running)), total=self._total)


@contextmanager
def warning_once(shown: Iterable[str] = ()) -> Iterator[None]:
    """Show each warning only once, and none of those `shown` already. Every cell would repeat those about its data."""
    before = warnings.showwarning
    # A forked worker is inside this block already.
    show = getattr(before, "__wrapped__", before)

    @wraps(show)
    def show_new(message: Warning | str, *details: Any, **options: Any) -> None:
        if str(message) not in _warned:
            _warned.add(str(message))
            show(message, *details, **options)

    _warned.clear()
    _warned.update(shown)
    warnings.showwarning = show_new
    try:
        yield
    finally:
        warnings.showwarning = before


def _share_done(job: CellJob) -> float:
    try:
        return (job.path / METRICS_FILE).read_bytes().count(b"\n") / job.config.rounds
    except OSError:
        return 0.0


def run_cells(
    plan: Plan,
    cells: Mapping[str, Config],
    outcomes: Outcomes,
    cores: int,
    progress: Progress,
    widen: Callable[[], None],
) -> None:
    """Train every unfinished cell, and add those that fail to `plan.failures`. `widen` may add cells as others end."""
    import torch

    from fedalign.simulation.engines.pool import Pool

    has_gpu = torch.cuda.is_available()
    # A cell then trains inside its GPU's process, which keeps CUDA and its libraries loaded for the next.
    by_card = has_gpu and all(map(_fits_one_card, cells.values()))
    cores = torch.cuda.device_count() if by_card else cores
    side_by_side = sum(by_card or not _needs_the_machine(config, has_gpu) for config in cells.values())
    pool = Pool(min(cores, max(1, side_by_side)), fork=_can_fork(has_gpu), gpus=by_card, fork_again=True)
    running: dict[Future[str | None], CellJob] = {}
    try:
        waiting, undecided = waiting_cells(plan, outcomes)
        while waiting or running:
            progress.expect(len(waiting) + undecided + len(running))
            while waiting and (free := cores - sum(job.cores for job in running.values())):
                name, config = waiting[0], cells[waiting[0]]
                alone = not by_card and _needs_the_machine(config, has_gpu)
                if alone and running:
                    break
                share = cores if alone else 1 if by_card else max(1, free // len(waiting))
                job = cell_job(name, config, outcomes[name].path, share, plan, alone=alone)
                running[pool.submit(partial(train_on, job))] = job
                waiting.pop(0)
            ended = wait(running, 1.0, FIRST_COMPLETED).done
            for future in ended:
                record_end(running.pop(future).name, future.result(), plan, outcomes, progress)
            if ended:
                widen()
                waiting, undecided = waiting_cells(plan, outcomes)
                waiting = [name for name in waiting if all(job.name != name for job in running.values())]
            progress.refresh(list(running.values()))
    finally:
        pool.close(STOP_SECONDS)


def usable_cores(config: Config) -> int:
    return core_count() if config.engine.workers == "auto" else max(1, config.engine.workers)


def cell_job(name: str, config: Config, path: Path, cores: int, plan: Plan, *, alone: bool = False) -> CellJob:
    """The job that trains a cell on `cores` cores. A cell that runs `alone` keeps its engine's own workers."""
    from fedalign.runs.plugins import plugin_digests, plugin_globals

    # A timeout needs a worker process to end, even for a cell with one core.
    own_workers = cores if cores > 1 or config.strategy.has_timeout else 0
    workers = config.engine.workers if alone else own_workers
    config = load_config(config, {"engine.workers": workers, "output.report": False})
    seeds = plan.candidate_of(name)[1].tuning if config.seed in plan.tune_seeds else []
    return CellJob(name, config, path, cores, plugin_digests(config), plugin_globals(config), tuning_seeds=seeds)


def record_end(name: str, error: str | None, plan: Plan, outcomes: Outcomes, progress: Progress) -> None:
    outcomes.forget(name)
    if error == _RULED_OUT:
        for other in plan.candidate_of(name)[1].tuning:
            outcomes.forget(other)
    elif outcomes[name].status == "unfinished":
        plan.failures[name] = _without_traceback(error or "it stopped before its last round", name)
        outcomes.forget(name)
        progress.show_traceback(error or "")
    progress.finished(name, outcomes[name])


def waiting_cells(plan: Plan, outcomes: Outcomes) -> tuple[list[str], int]:
    """The unfinished cells in order, and how many more will follow once tuning has chosen."""
    choices = [choose(plan, row, outcomes) for row in plan.rows]
    alive = [trial.candidate.tuning for choice in choices for trial in choice.trials if trial.status != "diverged"]
    is_tuning = [any(trial.status == "unfinished" for trial in choice.trials) for choice in choices]
    if plan.tune_steps != 0:
        # An arm may yet try the values that another arm of its setting finds.
        groups = {row.group for row, is_busy in zip(plan.rows, is_tuning, strict=True) if is_busy}
        is_tuning = [row.group in groups and bool(row.candidates[0].tuning) for row in plan.rows]
    chosen = [
        one.chosen.reported for one, is_busy in zip(choices, is_tuning, strict=True) if one.chosen and not is_busy
    ]
    # Seed by seed, so that a candidate's later seeds can be spared, and a comparison stopped early has whole pairs.
    tuning, reported = ([name for names in zip(*one, strict=True) for name in names] for one in (alive, chosen))
    names = [name for name in dict.fromkeys(tuning + reported) if outcomes[name].status == "unfinished"]
    return names, sum(is_tuning) * len(plan.seeds)


def _can_fork(has_gpu: bool) -> bool:
    """Whether to fork the workers. Forking spares them their imports, but CUDA does not survive a fork."""
    return sys.platform == "linux" and not has_gpu


def _without_traceback(error: str, name: str) -> str:
    summary, has_traceback, _ = error.partition("\nTraceback")
    return f"{summary}; the traceback is in {CELLS_FOLDER}/{name}/{SUMMARY_FILE}" if has_traceback else error


def _fits_one_card(config: Config) -> bool:
    engine = config.engine
    return engine.name == "local" and engine.device in ("auto", "cuda") and engine.workers == "auto"


def _needs_the_machine(config: Config, has_gpu: bool) -> bool:
    """Whether a cell must run alone, because a GPU run or Flower's runtime starts workers of its own."""
    on_cpu = config.engine.device == "cpu" or (config.engine.device == "auto" and not has_gpu)
    return config.engine.name != "local" or not on_cpu


def train_on(job: CellJob, worker: "WorkerProcess") -> str | None:
    """Have `worker` train `job`. Returns why it failed, or None if it completed or diverged."""
    try:
        error: str | None = worker.call(_train, lambda: job, None, attempts=2)
    except WorkerLostError:
        return f"its process died with status {worker.exit_status}; it may have run out of memory"
    if error and job.config.engine.device != "cpu" and worker.started_afresh:
        # After some errors CUDA refuses all further work in that process.
        worker.discard()
    return error


def _train(job: CellJob) -> str | None:
    from fedalign.runs.plugins import changed_plugins, check_globals, keep_loaded_plugins, plugin_digests
    from fedalign.simulation.launch import run

    signal.signal(signal.SIGTERM, _interrupt_once)
    keep_loaded_plugins()
    # The plan's notes name the settings that no arm uses.
    warnings.simplefilter("ignore", IgnoredSettingWarning)
    # A Flower strategy logs two lines a round, which would bury the comparison's own.
    logging.getLogger("flwr").addFilter(_is_warning)
    try:
        if job.script and any(name.startswith("__main__:") for name in job.plugins or ()):
            # This does nothing in a forked worker, which has the script already.
            import_main_path(job.script)
        if job.plugins and (changed := changed_plugins(job.plugins, plugin_digests(job.config))):
            return f"the code of {changed} was edited during the comparison"
        check_globals(job.plugin_globals, job.config)
        on_round = partial(_stop_if_diverged, job) if job.tuning_seeds else None
        with warning_once(job.warned | _warned):
            run(job.config, out=job.path, resume=True, on_round=on_round)
    except DivergedError:
        return None
    except _RuledOut:
        return _RULED_OUT
    except Exception as error:
        return explain(error)
    return None


def _stop_if_diverged(job: CellJob, line: dict[str, Any]) -> None:
    """End a tuning run that has blown up but is still finite, or whose candidate has diverged on another seed."""
    if (line.get("update_norm") or 0) > _HUGE_NORM:
        raise DivergedError(f"the model blew up in round {line['round']}: it moved by {line['update_norm']:.1e}")
    if any(stored_status(job.path.with_name(name)) == "diverged" for name in job.tuning_seeds if name != job.name):
        raise _RuledOut


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


def _interrupt_once(signal_number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt
