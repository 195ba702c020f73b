"""Decide which cell runs next, and on how many cores."""

import sys
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from pathlib import Path

from fedalign.comparison.cells import STOP_SECONDS, Job, train_on
from fedalign.comparison.folder import CELLS_FOLDER, Outcomes
from fedalign.comparison.plan import Plan
from fedalign.comparison.progress import Progress
from fedalign.comparison.tuning import choose
from fedalign.config import Config, load_config
from fedalign.runs.record import SUMMARY_FILE


def run_cells(plan: Plan, cells: Mapping[str, Config], outcomes: Outcomes, cores: int, progress: Progress) -> None:
    """Train every unfinished cell, and add those that fail to `plan.failures`."""
    import torch

    from fedalign.simulation.engines.pool import Pool

    has_gpu = torch.cuda.is_available()
    # A cell then trains inside its GPU's process, which keeps CUDA and its libraries loaded for the next.
    by_card = has_gpu and all(map(_fits_one_card, cells.values()))
    cores = torch.cuda.device_count() if by_card else cores
    alone = {name for name, config in cells.items() if not by_card and _needs_the_machine(config, has_gpu)}
    pool = Pool(min(cores, max(1, len(cells) - len(alone))), fork=_can_fork(has_gpu), gpus=by_card, fork_again=True)
    running: dict[Future[str | None], Job] = {}
    try:
        waiting, undecided = _waiting(plan, outcomes)
        while waiting or running:
            progress.expect(len(waiting) + undecided + len(running))
            while waiting and (free := cores - sum(job.cores for job in running.values())):
                name, config = waiting[0], cells[waiting[0]]
                if name in alone and running:
                    break
                share = cores if name in alone else 1 if by_card else max(1, free // (len(waiting) + undecided))
                job = _job(name, config, outcomes[name].path, share, alone=name in alone)
                running[pool.submit(partial(train_on, job))] = job
                waiting.pop(0)
            ended = wait(running, 1.0, FIRST_COMPLETED).done
            for future in ended:
                _record_end(running.pop(future).name, future.result(), plan, outcomes, progress)
            if ended:
                waiting, undecided = _waiting(plan, outcomes)
                waiting = [name for name in waiting if all(job.name != name for job in running.values())]
            progress.refresh(list(running.values()))
    finally:
        pool.close(STOP_SECONDS)


def usable_cores(config: Config) -> int:
    from fedalign.training.hardware import core_count

    return core_count() if config.engine.workers == "auto" else max(1, config.engine.workers)


def _job(name: str, config: Config, path: Path, cores: int, *, alone: bool = False) -> Job:
    """A cell on so many `cores`. One that runs `alone` keeps its engine's own workers."""
    from fedalign.runs.plugins import plugin_digests

    # A timeout needs a worker process to end, even for a cell with one core.
    own_workers = cores if cores > 1 or config.strategy.has_timeout else 0
    workers = config.engine.workers if alone else own_workers
    config = load_config(config, {"engine.workers": workers, "output.report": False})
    return Job(name, config, path, cores, plugin_digests(config))


def _record_end(name: str, error: str | None, plan: Plan, outcomes: Outcomes, progress: Progress) -> None:
    outcomes.forget(name)
    if outcomes[name].status == "unfinished":
        plan.failures[name] = _brief(error or "it stopped before its last round", name)
        outcomes.forget(name)
        progress.show_traceback(error or "")
    progress.finished(name, outcomes[name])


def _waiting(plan: Plan, outcomes: Outcomes) -> tuple[list[str], int]:
    """The unfinished cells in order, and how many more will follow once tuning has chosen."""
    tuning = [name for row in plan.rows for candidate in row.candidates for name in candidate.tuning]
    choices = [choose(row, outcomes) for row in plan.rows]
    chosen = [choice.chosen.reported for choice in choices if choice.chosen]
    # Seed by seed, so that a comparison stopped early has whole pairs.
    reported = [name for names in zip(*chosen, strict=True) for name in names]
    undecided = sum(any(trial.status == "unfinished" for trial in choice.trials) for choice in choices)
    names = [name for name in dict.fromkeys(tuning + reported) if outcomes[name].status == "unfinished"]
    return names, undecided * len(plan.seeds)


def _can_fork(has_gpu: bool) -> bool:
    """Forking spares each worker its imports, but CUDA does not survive it."""
    return sys.platform == "linux" and not has_gpu


def _brief(error: str, name: str) -> str:
    summary, has_traceback, _ = error.partition("\nTraceback")
    return f"{summary}; the traceback is in {CELLS_FOLDER}/{name}/{SUMMARY_FILE}" if has_traceback else error


def _fits_one_card(config: Config) -> bool:
    engine = config.engine
    return engine.name == "local" and engine.device in ("auto", "cuda") and engine.workers == "auto"


def _needs_the_machine(config: Config, has_gpu: bool) -> bool:
    """A GPU run or Flower's runtime spreads its own workers."""
    on_cpu = config.engine.device == "cpu" or (config.engine.device == "auto" and not has_gpu)
    return config.engine.name != "local" or not on_cpu
