"""A run's result: the sentences that open its page, and the lines that are printed when it ends."""

from typing import Any

from fedalign.report.guessing import rival_guess
from fedalign.report.series import (
    Window,
    by_round,
    final,
    guarantee,
    is_gossip,
    keeps_local,
    last_row_with,
    latest,
    withheld_note,
)
from fedalign.report.settings import strategy_name
from fedalign.report.text import counted
from fedalign.report.unseen import unseen_words
from fedalign.report.words import proper
from fedalign.runs.metrics import METRICS, Metric, client_metrics, lookup, main_score, scores_of
from fedalign.runs.record import CHECKPOINT_FILE, MODEL_FILE, STATE_FOLDER, RunRecord
from fedalign.util.formats import duration

_BEST_FILE = "best.safetensors"
_BARRIERS = {
    "fusion_loss_barrier": "fusion",
    "pair_loss_barrier": "between clients",
    "calibrated_loss_barrier": "calibrated",
    "aligned_loss_barrier": "aligned",
    "global_loss_barrier": "to global",
}


def result_line(run: RunRecord) -> dict[str, Any]:
    """The line of metrics that is the result of `run`: under `eval.patience` the best on validation, else the last."""
    return (run.config.eval.patience and _best_line(run)) or last_row_with(run, main_score(run.config).path)


def _best_line(run: RunRecord) -> dict[str, Any]:
    return next((line for line in run.metrics if line["round"] == run.summary.get("best_round")), {})


def whose(run: RunRecord) -> str:
    """Words to follow a score's name, where it is not the global model's."""
    if is_gossip(run):
        return " of the nodes' own models"
    return " of the clients' own models" if keeps_local(run.config) else ""


def result_paragraphs(run: RunRecord) -> list[str]:
    """The result of `run` in one sentence, and then what must be known to read it."""
    score, line, window = main_score(run.config), result_line(run), Window.common_to([run])
    if (value := window.last(run) if window.tasks else lookup(line, score.path)) is None:
        return _stopping(run)
    if window.tasks:
        when = f"at the end{'s' if window.length > 1 else ''} of the {window.name()}"
    elif window.best and "best_round" in run.summary:
        when = f"in round {line['round']:,}, the best on validation data"
    else:
        when = f"after {counted(line['round'], 'round')}"
    opening = "Result" if run.summary.get("status") == "completed" else "So far"
    split = "training" if run.config.scores_training_set else "test"
    text = f"{opening}: with {proper(strategy_name(run))}, the {split} {score.noun}{whose(run)} is "
    return [f"{text}{score.format.text(value)} {when}.", *_qualifications(run)]


def _qualifications(run: RunRecord) -> list[str]:
    score, line, window = main_score(run.config), result_line(run), Window.common_to([run])
    written, notes = score.format.text, _stopping(run)
    if (best := _best_line(run)) and not window.best and (value := lookup(best, score.path)) is not None:
        notes.append(f"Round {best['round']:,} was the best on validation data, with a test {score.noun} of ")
        notes[-1] += f"{written(value)}; it is in {_BEST_FILE}."
    if (averaged := lookup(line, f"average_{score.path}")) is not None:
        notes.append(f"The nodes' average, which no node holds, has {written(averaged)}; it is in {MODEL_FILE}.")
    if (unseen := lookup(line, f"unseen_{score.path}")) is not None:
        seen = lookup(line, f"seen_{score.path}")
        beside = "" if seen is None else f"{written(seen)} on the clients that trained, and "
        notes.append(f"{score.label} is {beside}{written(unseen)} on {unseen_words([run])}.")
    judged = window if window.best else Window(1, tasks=False)
    if guess := rival_guess([run], judged, by_client=keeps_local(run.config)):
        notes.append(guess.sentence("the model"))
    return notes


def _stopping(run: RunRecord) -> list[str]:
    stopped_by, played = run.summary.get("stopped_by"), f"{len(run.metrics):,} of {run.config.rounds:,} rounds"
    sentences = []
    if stopped_by == "patience":
        waited = counted(run.config.eval.patience or 0, "scoring")
        sentences.append(f"Training stopped after {played}, since validation had not improved in {waited}.")
    elif stopped_by:
        sentences.append(f"{stopped_by} stopped training after {played}.")
    if run.config.eval.patience and "best_round" in run.summary:
        sentences.append(f"The result's model is {_BEST_FILE}, and {MODEL_FILE} is the last round's.")
    return [" ".join(sentences)] if sentences else []


def closing_lines(run: RunRecord) -> list[str]:
    """The scores of a finished `run`, those of its moving average and its clients, and its last barriers."""
    score, last, line, window = main_score(run.config), run.metrics[-1], result_line(run), Window.common_to([run])

    def with_mean(path: str) -> str:
        shown, mean = (score.format.text(one, fine=True) for one in (lookup(line, path), window.last(run, path)))
        return shown if window.length == 1 else f"{shown} (mean of the {window.name()}: {mean})"

    def figures(words: dict[Metric, str], source: dict[str, Any]) -> str:
        values = {one: value for one in words if (value := lookup(source, one.path)) is not None}
        return ", ".join(f"{words[one]} {one.format.text(value)}" for one, value in values.items())

    length = f"after {counted(last['round'], 'round')} of {strategy_name(run)}"
    if window.best and line:
        length = f"in round {line['round']:,} of {strategy_name(run)}, the best on validation data"
    if by_round(run, score.path) or score.path in last:
        lines = [f"{score.label}{whose(run)} {length}: {with_mean(score.path)}"]
    else:
        lines = [f"Finished {length}. {withheld_note([run])}".strip()]
    if others := figures({one: one.label for one in scores_of(run.config)[1:]}, line):
        lines.append(others)
    lines += _qualifications(run)
    if (clock := final(run, "clock")) is not None:
        lines.append(f"Simulated time: {duration(clock)}")
    if spent := guarantee(run):
        lines.append(f"Privacy: {spent}, with a noise multiplier of {last['noise_multiplier']:g}")
        if run.config.privacy.public_data:
            lines.append("With privacy.public_data the noise follows from the seed, so this ε protects nobody")
        else:
            lines.append(f"Keep {CHECKPOINT_FILE} and {STATE_FOLDER}/ secret: with them the noise can be subtracted")
    if (averaged := f"ema_{score.path}") in line:
        lines.append(f"{score.label} of its moving average: {with_mean(averaged)}")
    if by_client := figures({one: one.noun for one in client_metrics(score)}, line):
        lines.append(f"By client: {by_client}")
    pairs = "neighbours" if is_gossip(run) else "clients"
    if barriers := figures({METRICS[name]: words.replace("clients", pairs) for name, words in _BARRIERS.items()}, last):
        lines.append(f"Loss barriers: {barriers}")
    if (share := latest(run, (moved := METRICS["units_moved"]).path)) is not None:
        lines.append(f"{moved.label} between {pairs}: {moved.format.text(share)}")
    return lines
