"""Show apart the scores on clients that appear only in the test data."""

from collections.abc import Iterable, Sequence

from fedalign.report.series import last_row_with
from fedalign.report.text import TextTable, counted, listed
from fedalign.runs.metrics import Metric, scores_of
from fedalign.runs.record import RunRecord

_KEY = "by_unseen_client"
_MOST_NAMED = 5
_MOST_ROWS = 50


def unseen_scores(run: RunRecord, score: Metric) -> dict[str, float | None]:
    """The last `score` of `run` on each unseen client, by the client's name."""
    found = last_row_with(run, _KEY).get(_KEY) or {}
    return dict(zip(map(str, found.get("clients", [])), found.get(score.name, []), strict=False))


def unseen_words(runs: Iterable[RunRecord]) -> str:
    """The unseen clients of `runs`, as in "the unseen client Oslo"."""
    lines = [last_row_with(run, _KEY).get(_KEY) or {} for run in runs]
    names = list(dict.fromkeys(str(name) for line in lines for name in line.get("clients", [])))
    return f"the unseen client{'' if len(names) == 1 else 's'} {listed(names, _MOST_NAMED)}".strip()


def unseen_table(runs: Sequence[RunRecord], labels: Sequence[str]) -> TextTable:
    """A row for each unseen client of each of `runs`."""
    scores = list(dict.fromkeys(score for run in runs for score in scores_of(run.config) if unseen_scores(run, score)))
    rows = []
    for run, label in zip(runs, labels, strict=True):
        found = last_row_with(run, _KEY).get(_KEY) or {}
        values = [unseen_scores(run, score) for score in scores]
        for name, examples in zip(map(str, found.get("clients", [])), found.get("examples", []), strict=True):
            figures = [score.format.text(own.get(name)) for score, own in zip(scores, values, strict=True)]
            rows.append([label, name, f"{examples:,}", *figures])
    caption = "In the last round that was played."
    if len(rows) > _MOST_ROWS:
        caption += f" metrics.jsonl has {counted(len(rows) - _MOST_ROWS, 'more client')}."
    header, skipped = ["Run", "Client", "Test examples", *(score.label for score in scores)], int(len(runs) == 1)
    return TextTable("", header[skipped:], [row[skipped:] for row in rows[:_MOST_ROWS]], caption, 2 - skipped)
