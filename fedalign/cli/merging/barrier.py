"""`fedalign barrier`: the paths between every pair of models."""

import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path

from fedalign.cli.merging.measuring import measure_pairs
from fedalign.cli.merging.model_set import ModelSet
from fedalign.cli.merging.outputs import check_new, creating, write_report
from fedalign.cli.merging.results import alignment_tables, as_json, members_table, pairs_table
from fedalign.cli.merging.terminal import Terminal
from fedalign.config import Config
from fedalign.runs.record import REPORT_FILE
from fedalign.training.hardware import true_float32

RESULT_FILE = "barrier.json"


@true_float32()
def measure_barriers(
    paths: Sequence[Path], config: Config, *, repair: bool, out: Path | None, print_json: bool
) -> None:
    """With `print_json` and no `out`, nothing is written."""
    folder = out.expanduser() if out else None if print_json else _free_folder()
    if folder:
        check_new(folder / RESULT_FILE)
        check_new(folder / REPORT_FILE)
    terminal, bench = Terminal(quiet=print_json), ModelSet(config, paths)
    terminal.table(members_table(bench.members))
    terminal.warn(bench.warnings)
    study = measure_pairs(bench, terminal, bench.members, config.barrier.align, repair=repair, calibrated=True)
    terminal.warn(study.notes)
    for table in (pairs_table(study), *alignment_tables(study)):
        terminal.table(table)
    text = json.dumps(as_json(study) | {"warnings": terminal.warnings}, allow_nan=False)
    if print_json:
        print(text, flush=True)
    if folder:
        with creating(folder / RESULT_FILE) as scratch:
            scratch.write_text(text + "\n", encoding="utf-8")
        terminal.say(f"Figures: {folder / RESULT_FILE}")
        if config.output.report:
            write_report(folder / REPORT_FILE, "Barriers between models", bench, terminal, study)


def _free_folder() -> Path:
    folders = (Path("runs", f"barrier-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not os.path.lexists(folder))
