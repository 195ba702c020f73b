"""Decide which cell runs next, and on how many cores."""

import sys
from collections.abc import Mapping

from fedalign.comparison.outcomes import Outcomes
from fedalign.comparison.plan import Plan
from fedalign.comparison.pool import Job, Pool
from fedalign.comparison.progress import Progress
from fedalign.comparison.tuning import choose
from fedalign.config import Config, load_config


def run_cells(plan: Plan, cells: Mapping[str, Config], outcomes: Outcomes, cores: int, progress: Progress) -> None:
    """Train every unfinished cell, and add those that fail to `plan.failures`."""
    import torch

    has_gpu = torch.cuda.is_available()
    pool = Pool(fork=_can_fork(has_gpu))
    crashed: set[str] = set()
    try:
        waiting, undecided = _waiting(plan, outcomes)
        while waiting or pool.running():
            progress.expect(len(waiting) + undecided + len(pool.running()))
            while waiting and (free := cores - sum(job.cores for job in pool.running())):
                name, config = waiting[0], cells[waiting[0]]
                alone = _needs_the_machine(config, has_gpu)
                if alone and pool.running():
                    break
                share = cores if alone else max(1, free // (len(waiting) + undecided))
                workers = config.engine.workers if alone else (share if share > 1 or _has_timeout(config) else 0)
                settings = {"engine.workers": workers, "output.report": False}
                pool.start(Job(name, load_config(config, settings), outcomes[name].path, share))
                waiting.pop(0)
            endings = pool.wait(1.0)
            for ending in endings:
                name = ending.job.name
                outcomes.forget(name)
                if ending.crashed and name not in crashed and outcomes[name].status == "unfinished":
                    crashed.add(name)
                    continue
                if outcomes[name].status == "unfinished":
                    plan.failures[name] = ending.error or "it stopped before its last round"
                    outcomes.forget(name)
                progress.finished(name, outcomes[name])
            if endings:
                waiting, undecided = _waiting(plan, outcomes)
                running = {job.name for job in pool.running()}
                waiting = [name for name in waiting if name not in running]
            progress.refresh(pool.running())
    finally:
        pool.close()


def usable_cores(config: Config) -> int:
    from fedalign.hardware import core_count

    return core_count() if config.engine.workers == "auto" else max(1, config.engine.workers)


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


def _has_timeout(config: Config) -> bool:
    """A timeout needs a worker process to end, even for a cell with one core."""
    return config.strategy.timeout != Config().strategy.timeout


def _needs_the_machine(config: Config, has_gpu: bool) -> bool:
    """A GPU run or Flower's runtime spreads its own workers."""
    on_cpu = config.engine.device == "cpu" or (config.engine.device == "auto" and not has_gpu)
    return config.engine.name != "local" or not on_cpu
