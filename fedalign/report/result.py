"""A run's result, and the sentences that open its page with it."""

from typing import Any

from fedalign.report.guessing import rival_guess
from fedalign.report.series import Window, is_gossip, last_row_with
from fedalign.report.text import counted
from fedalign.report.unseen import unseen_words
from fedalign.runs.metrics import lookup, main_score
from fedalign.runs.record import BEST_FILE, MODEL_FILE, RunRecord


def result_line(run: RunRecord) -> dict[str, Any]:
    """The line of metrics that is the result of `run`: under `eval.patience` the best on validation, else the last."""
    return (run.config.eval.patience and run.best) or last_row_with(run, main_score(run.config).path)


def whose(run: RunRecord) -> str:
    """Words to follow a score's name, where it is not the global model's."""
    if is_gossip(run):
        return " of the nodes' own models"
    return " of the clients' own models" if run.config.is_personalised else ""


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
    text = f"{opening}: the {split} {score.noun}{whose(run)} is "
    return [f"{text}{score.format.text(value)} {when}.", *qualifications(run)]


def qualifications(run: RunRecord) -> list[str]:
    """Sentences on an early stop, the best model, unseen clients, and a guess that would do as well as `run`."""
    score, line, window = main_score(run.config), result_line(run), Window.common_to([run])
    written, notes = score.format.text, _stopping(run)
    best = run.best or {}
    if (value := lookup(best, f"ema_{score.path}")) is not None:
        when = f"The moving average was at its best on validation data in round {best['round']:,}"
        notes.append(f"{when}, with a test {score.noun} of {written(value)}; it is in {BEST_FILE}.")
    elif best is not line and (value := lookup(best, score.path)) is not None:
        when = f"Round {best['round']:,} was the best on validation data"
        notes.append(f"{when}, with a test {score.noun} of {written(value)}; its {_saved(run)} is {BEST_FILE}.")
    if (averaged := lookup(line, f"average_{score.path}")) is not None:
        where = "" if run.config.eval.patience else f"; it is in {MODEL_FILE}"
        notes.append(f"The nodes' average, which no node holds, has {written(averaged)}{where}.")
    if (unseen := lookup(line, f"unseen_{score.path}")) is not None:
        seen = lookup(line, f"seen_{score.path}")
        beside = "" if seen is None else f"{written(seen)} on the clients that trained, and "
        notes.append(f"{score.label} is {beside}{written(unseen)} on {unseen_words([run])}.")
    judged = window if window.best else Window(1, tasks=False)
    if guess := rival_guess([run], judged, by_client=run.config.is_personalised):
        notes.append(guess.sentence("the model"))
    return notes


def _saved(run: RunRecord) -> str:
    """What the model files of `run` hold. The nodes' and the clients' own models are not in them."""
    return "averaged model" if is_gossip(run) else "global model" if run.config.is_personalised else "model"


def _stopping(run: RunRecord) -> list[str]:
    stopped_by, played = run.summary.get("stopped_by"), f"{len(run.metrics):,} of {run.config.rounds:,} rounds"
    sentences = []
    if stopped_by == "patience":
        waited = counted(run.config.eval.patience or 0, "scoring")
        sentences.append(f"Training stopped after {played}, since validation had not improved in {waited}.")
    elif stopped_by:
        sentences.append(f"{stopped_by} stopped training after {played}.")
    if run.config.eval.patience and run.best and run.config.eval.ema is None:
        sentences.append(f"The best round's {_saved(run)} is {BEST_FILE}, and {MODEL_FILE} is the last round's.")
    return [" ".join(sentences)] if sentences else []
