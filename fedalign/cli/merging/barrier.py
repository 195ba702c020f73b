"""`fedalign barrier`: the paths between every pair of models."""

import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path

from fedalign.cli.merging.model_set import ModelSet
from fedalign.cli.merging.outputs import Terminal, check_new, creating, write_page
from fedalign.cli.merging.paths import measure_pairs
from fedalign.cli.merging.tables import alignment_tables, as_json, members_table, metric_tables, pairs_table
from fedalign.config import Config
from fedalign.runs.record import REPORT_FILE
from fedalign.training.hardware import true_float32

RESULT_FILE = "barrier.json"


@true_float32()
def measure_barriers(
    paths: Sequence[Path], config: Config, *, repair: bool, out: Path | None, print_json: bool
) -> None:
    """Print and save the barriers between the models at `paths`. With `print_json` and no `out`, nothing is saved."""
    folder = out.expanduser() if out else None if print_json else _free_folder()
    if folder:
        check_new(folder / RESULT_FILE)
        check_new(folder / REPORT_FILE)
    terminal, models = Terminal(quiet=print_json), ModelSet(config, paths)
    terminal.table(members_table(models.members, models.judging.asked))
    terminal.warn(models.near_chance())
    study = measure_pairs(models, terminal, models.members, config.barrier.align, repair=repair, calibrated=True)
    terminal.warn(study.notes)
    for table in (pairs_table(study), *metric_tables(study), *alignment_tables(study)):
        terminal.table(table)
    text = json.dumps(as_json(study) | {"warnings": terminal.warnings}, allow_nan=False)
    if print_json:
        print(text, flush=True)
    if folder:
        with creating(folder / RESULT_FILE) as scratch:
            scratch.write_text(text + "\n", encoding="utf-8")
        terminal.say(f"Figures: {folder / RESULT_FILE}")
        if config.output.report:
            from fedalign.cli.merging.page import paths_page  # Matplotlib takes a second to import

            write_page(folder / REPORT_FILE, paths_page("Barriers between models", models, terminal, study), terminal)


def _free_folder() -> Path:
    folders = (Path("runs", f"barrier-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not os.path.lexists(folder))
