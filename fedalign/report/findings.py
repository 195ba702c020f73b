"""What a run found: the sentences on alignment and fusion on its page, and the lines that are printed when it ends."""

from typing import Any

import numpy as np

from fedalign.report.partition import label_skew
from fedalign.report.result import qualifications, result_line, whose
from fedalign.report.series import (
    Window,
    barrier_scores,
    by_round,
    final,
    guarantee,
    is_gossip,
    last_row_with,
    latest,
    withheld_note,
)
from fedalign.report.settings import strategy_name
from fedalign.report.text import counted, printable
from fedalign.runs.metrics import METRICS, Metric, client_metrics, lookup, main_score, scores_of
from fedalign.runs.record import CHECKPOINT_FILE, PARTITION_FILE, STATE_FOLDER, RunRecord
from fedalign.util.formats import decimal, duration, percent

_FEW_UNITS = 0.01
_EVEN_MIX = 0.1
_NEAR_CHANCE = 1.1
# The label is standardised, so predicting its mean has a loss of about 1.
_NEAR_CONSTANT = 0.95
# A smaller loss is shown as 0.000.
_NO_LOSS = 0.0005
_BARRIERS = {
    "fusion_loss_barrier": "fusion",
    "pair_loss_barrier": "between clients",
    "calibrated_loss_barrier": "calibrated",
    "aligned_loss_barrier": "aligned",
    "global_loss_barrier": "to global",
}


def findings(run: RunRecord) -> list[str]:
    """Paragraphs on whether the neurons of `run` stayed aligned, what fusion did, and how much of that is skew."""
    row = last_row_with(run, "barrier")
    if not row:
        cause = "No barrier was measured" if run.config.barrier.every else "Barriers were off (barrier.every = 0)"
        return [f"{cause}, so this run says nothing about alignment or fusion."]
    if row.get("clients", run.config.partition.clients) == 1:
        return [f"Round {row['round']} had the model of only one client, so there was nothing to align or to fuse."]
    counts = np.array(run.partition()["counts"]) if (run.path / PARTITION_FILE).is_file() else None
    alignment = _alignment(run, row) + _between_pairs(row)
    paragraphs = [alignment, _fusion(run, row)]
    if run.config.data.is_regression:
        paragraphs.append(_near_constant(row))
    elif run.config.data.has_classes and "perplexity" not in row:
        paragraphs += _skew(run, row, counts), _near_chance(row, counts)
    return list(filter(None, paragraphs))


def _value(row: dict[str, Any], name: str) -> float | None:
    return lookup(row, METRICS[name].path)


def _alignment(run: RunRecord, row: dict[str, Any]) -> str:
    barrier, when = row["barrier"], f"round {row['round']}"
    if not barrier.get("pairs"):
        cause = (
            "had no sampled pair of clients" if run.config.barrier.pairs else "compared no pairs (barrier.pairs = 0)"
        )
        return f"{when.capitalize()} {cause}, so alignment was not measured."
    if not (moved := barrier.get("units_moved")):
        return "This run did not record units moved, so it does not show whether the neurons stayed aligned."
    notes = printable("; ".join(moved.get("notes") or []))
    if (share := _value(row, "units_moved")) is None:
        return f"Units moved could not be measured{f': {notes}' if notes else ''}."
    state = "nearly aligned" if share < _FEW_UNITS else "partly misaligned" if share <= 0.5 else "mostly misaligned"
    pairs = counted(sum(curve["kind"] == "pair" for curve in barrier.get("curves") or []), "sampled pair")
    holders, pairs = ("nodes", f"{pairs} of neighbours") if is_gossip(run) else ("clients", pairs)
    text = (
        f"In {when} the {holders}' neurons were {state if share else 'aligned'}: over {pairs}, weight matching "
        f"moved {_share(share) if share else 'none'} of the units{' that can be matched' if notes else ''}."
    )
    layers = moved.get("by_layer") or {}
    if len(set(layers.values())) > 1:
        layer = max(layers, key=layers.__getitem__)
        text += f" No layer had a larger share than {printable(layer)}, with {_share(layers[layer])}."
    number, most = max(by_round(run, METRICS["units_moved"].path).items(), key=lambda entry: entry[1])
    return text + (f" In round {number} the overall share was {_share(most)}." if most >= share + _FEW_UNITS else "")


def _between_pairs(row: dict[str, Any]) -> str:
    raw, calibrated = _value(row, "pair_loss_barrier"), _value(row, "calibrated_loss_barrier")
    if raw is None:
        return ""
    also = "" if calibrated is None else f", and {decimal(calibrated)} once calibrated"
    return f" The loss barrier between the pairs was {decimal(raw)}{also}."


def _fusion(run: RunRecord, row: dict[str, Any]) -> str:
    holders, score = "nodes" if is_gossip(run) else "clients", barrier_scores([run])[0]
    subject = f"Averaging {'all ' if is_gossip(run) else ''}the {holders}' models in round {row['round']}"
    if (gap := _value(row, "fusion_loss_barrier")) is None:
        text = f"{subject} has no gain or cost to give, because a loss was not finite."
    elif abs(gap) < _NO_LOSS:
        text = f"{subject} neither gained nor cost anything in loss."
    else:
        text = f"{subject} was {_effect(gap)} in loss, against those models on their own."
    mean, clients = (lookup(row, f"barrier.{models}.{score.name}") for models in ("mean_model", "clients"))
    if mean is None or clients is None:
        return text
    # The average's own score is left to the table, since here it would be taken for the run's result.
    gap, unit = score.sign * (mean - clients), " points" if score.format.is_share else ""
    amount = score.format.number(abs(gap), like=mean)
    if score.name == "loss" or not float(amount):
        return text
    return f"{text} In {score.noun}, on the barrier's examples, it {'gained' if gap > 0 else 'cost'} {amount}{unit}."


def _skew(run: RunRecord, row: dict[str, Any], counts: np.ndarray | None) -> str:
    raw, calibrated = _value(row, "fusion_loss_barrier"), _value(row, "calibrated_fusion_loss_barrier")
    if raw is None:
        return ""
    if calibrated is None:
        return "There is no calibrated figure, so label skew's part in that is not known."
    opening = "With each model's class bias and confidence calibrated, averaging was"
    if abs(raw) < _NO_LOSS:
        return f"{opening} {_effect(calibrated)}. {_label_skew(run, counts, blamed=False)}".strip()
    explained = 1 - calibrated / raw
    part = "none" if explained <= 0 else "all" if explained >= 1 else _share(explained, digits=0)
    text = f"{opening} {_effect(calibrated)}, so those two account for {part} of the {'gain' if raw < 0 else 'cost'}."
    return f"{text} {_label_skew(run, counts, blamed=explained > 0)}".strip()


def _label_skew(run: RunRecord, counts: np.ndarray | None, *, blamed: bool) -> str:
    """A sentence on the label skew. Bias has other causes too, so skew is blamed only where there is some."""
    if counts is None:
        return ""
    skew = label_skew(counts)
    figure = f"{skew:.2f} on a scale of 0 to 1"
    if run.config.stream.name != "none":
        figure += " in the first task"
    if skew < _EVEN_MIX:
        return f"Label skew can have little part in that: it is only {figure}."
    return f"Both are marks of label skew, which is {figure}." if blamed else f"Label skew is {figure}."


def _near_chance(row: dict[str, Any], counts: np.ndarray | None) -> str:
    """A sentence if the models are at chance, where no barrier and no units moved must not read as good news."""
    scores = [_value(row, name) for name in ("client_accuracy", "mean_model_accuracy")]
    if counts is None or any(score is None or score > _NEAR_CHANCE / counts.shape[1] for score in scores):
        return ""
    chance = percent(1 / counts.shape[1])
    return f"The clients and their average scored little or no better than chance ({chance}), so all this says little."


def _near_constant(row: dict[str, Any]) -> str:
    losses = [_value(row, name) for name in ("client_loss", "mean_model_loss")]
    if any(loss is None or loss < _NEAR_CONSTANT for loss in losses):
        return ""
    return "The clients and their average did little or no better than the label's mean, so all this says little."


def _effect(gap: float) -> str:
    if abs(gap) < _NO_LOSS:
        return "neither a gain nor a cost"
    return f"a {'gain' if gap < 0 else 'cost'} of {decimal(abs(gap))}"


def _share(share: float, digits: int = 1) -> str:
    """`share` as a percentage, which is never rounded to 0% or 100%."""
    step = 0.01 / 10**digits
    if share < step:
        return f"under {percent(step, digits)}"
    return f"over {percent(1 - step, digits)}" if 1 - step < share < 1 else percent(share, digits)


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
    lines += qualifications(run)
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
