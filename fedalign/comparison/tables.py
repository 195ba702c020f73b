"""A comparison as narrow tables of text, which the page and each file format show."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean

from fedalign.comparison.arms import ArmResult
from fedalign.comparison.columns import (
    Column,
    arm_table,
    difference_column,
    epsilon_column,
    epsilon_spent,
    mean_column,
    rounds_to_target,
)
from fedalign.comparison.headline import headline_tables
from fedalign.comparison.measures import MOVED_IN, ON_UNSEEN, ROUNDS
from fedalign.comparison.results import ComparisonResults
from fedalign.report.series import all_scores, barrier_scores, by_round, final, is_gossip, last_row_with, moved_notes
from fedalign.report.text import TextTable, counted, describe, listed, show
from fedalign.report.unseen import unseen_words
from fedalign.report.words import capitalised, in_words
from fedalign.runs.metrics import METRICS, Metric, client_metrics
from fedalign.util.formats import MISSING, size

_MOST_LAYERS = 12
_SCORES_A_TABLE = 3
# Uploads closer than this differ only by a few rejected replies, or by headers.
_LEAST_UPLOAD_RATIO = 1.1


def make_tables(comparison: ComparisonResults) -> list[TextTable]:
    """All the tables, without the columns that no run measured or the tables that would be empty.

    The first is the one that goes with the answer.
    """
    course = _tasks if comparison.window.tasks else _cost
    tables = [*headline_tables(comparison), *_other_scores(comparison)]
    tables += [_text(comparison), _unseen(comparison)]
    tables += [_by_client(comparison, score) for score in all_scores(comparison.runs)]
    builders = (course, _protocol, _uploads, _privacy, _fusion, _pairs, _alignment, _layers, _aligned, _lora)
    tables += [build(comparison) for build in (*builders, _diagnostics, _tuning)]
    return [table for table in tables if table.rows and len(table.header) > table.text_columns]


def _other_scores(comparison: ComparisonResults) -> list[TextTable]:
    others, tables = [one for one in all_scores(comparison.runs) if one != comparison.score], []
    for start in range(0, len(others), _SCORES_A_TABLE):
        few = others[start : start + _SCORES_A_TABLE]
        columns = [column for one in few for column in (mean_column(comparison, one.name), difference_column(one.name))]
        directions = " ".join(f"A {one.better} {one.noun} is better." for one in few)
        title = capitalised(listed([one.noun for one in few]))
        tables.append(arm_table(comparison, title, columns, f"In the {comparison.window.name()}. {directions}"))
    return tables


def _unseen(comparison: ComparisonResults) -> TextTable:
    score, mean = comparison.score, partial(mean_column, comparison)
    columns = [
        mean(f"seen_{score.name}", "Seen clients"),
        mean(f"unseen_{score.name}", "Unseen clients"),
        difference_column(f"unseen_{score.name}"),
        *(mean(name) for name in comparison.measures if name.startswith(ON_UNSEEN)),
    ]
    caption = (
        f"{score.label} on the clients that trained and on {unseen_words(comparison.runs)}, in the "
        f"{comparison.window.name()}. The figures by name are those of the last round."
    )
    return arm_table(comparison, "Unseen clients", columns, caption)


def _protocol(comparison: ComparisonResults) -> TextTable:
    mean = partial(mean_column, comparison)
    columns = [mean("staleness"), mean(f"average_{comparison.score.name}"), mean("node_distance")]
    caption = ""
    if any("staleness" in arm.values for arm in comparison.arms):
        caption += "Staleness counts the server's steps between a client's download and its update, over the run. "
    if any(map(is_gossip, comparison.runs)):
        caption += "The averaged model is the mean of the nodes' weights, which no node holds."
    return arm_table(comparison, "Protocol", columns, caption.strip())


def _text(comparison: ComparisonResults) -> TextTable:
    window = comparison.window
    columns = [
        mean_column(comparison, "first_tasks_token_loss", f"Loss, {window.name('first')}"),
        mean_column(comparison, "token_loss", f"Loss, {window.name()}"),
        difference_column("token_loss"),
        mean_column(comparison, "perplexity"),
    ]
    caption = f"The mean loss of a predicted token, and the perplexity in the {window.name()}. Lower is better."
    return arm_table(comparison, "Text", columns, caption)


def _by_client(comparison: ComparisonResults, score: Metric) -> TextTable:
    mean, worst, tail, spread = client_metrics(score)
    # Where the mean is the main score, the first table has it.
    columns = [
        *(
            []
            if comparison.by_client and score == comparison.score
            else [mean_column(comparison, mean.name), difference_column(mean.name)]
        ),
        mean_column(comparison, worst.name),
        mean_column(comparison, tail.name),
        mean_column(comparison, spread.name, "Spread"),
        mean_column(comparison, f"global_{score.name}"),
    ]
    caption = (
        f"Each client's {score.noun} on its own test examples, in the {comparison.window.name()}. Every client "
        "counts the same. Spread is the standard deviation between clients, and ± that between seeds."
    )
    if any(f"global_{score.name}" in arm.values for arm in comparison.arms):
        caption += " The global model, where an arm has one, is scored on the whole test set."
    return arm_table(comparison, f"{score.label} by client", columns, caption)


def _cost(comparison: ComparisonResults) -> TextTable:
    uncounted = {arm.row.group for arm in comparison.arms if arm.has_other_rounds}
    columns = [
        mean_column(comparison, f"best_{comparison.score.name}"),
        Column("Target", lambda arm: comparison.score.format.text(arm.target)),
        Column(METRICS[ROUNDS].label, lambda arm: MISSING if arm.row.group in uncounted else rounds_to_target(arm)),
        *_spending(),
    ]
    caption = "Time is real, and depends on what shared the machine."
    if not comparison.window.best:
        caption = f"The best round is picked on the test set, so it flatters, and no verdict goes by it. {caption}"
    return arm_table(comparison, "Speed and cost", columns, caption)


def _tasks(comparison: ComparisonResults) -> TextTable:
    score, window = comparison.score, comparison.window
    columns = [
        mean_column(comparison, f"first_tasks_{score.name}", window.name("first").capitalize()),
        mean_column(comparison, score.name, window.name().capitalize()),
        mean_column(comparison, f"earlier_tasks_{score.name}", "Earlier tasks"),
        mean_column(comparison, "dead_share"),
        *_spending(),
    ]
    change, worse = ("fall", "lower") if score.better == "higher" else ("rise", "higher")
    caption = (
        f"A {change} from the first tasks to the last is lost plasticity. Earlier tasks is the {score.noun} on those "
        f"just before the current one, over the {window.name()}: the {worse}, the more is forgotten."
    )
    return arm_table(comparison, "Tasks", columns, caption)


def _uploads(comparison: ComparisonResults) -> TextTable:
    """Empty unless the arms upload different amounts."""

    def total(arm: ArmResult) -> str:
        return size(uploaded(arm)) if arm.runs else MISSING

    def smaller(arm: ArmResult) -> str:
        own, baseline = uploaded(arm), uploaded(arm.baseline or arm)
        return f"{baseline / own:,.1f}" if own and baseline else MISSING

    score = comparison.score
    difference = Column(f"{score.label} difference", difference_column(score.name).cell)
    columns = [Column("Uploaded", total), Column("Times smaller", smaller), difference]
    caption = "What all clients sent up in one run, as the mean over the seeds, and against the baseline's."
    differ = any(map(uploads_differ, comparison.groups().values()))
    return arm_table(comparison, "Uploads", columns if differ else [], caption)


def uploaded(arm: ArmResult) -> float:
    """The bytes that all clients sent up in one run, as the mean over the seeds."""
    return fmean(sum(by_round(run, "bytes_up").values()) for run in arm.runs) if arm.runs else 0.0


def uploads_differ(arms: Sequence[ArmResult]) -> bool:
    totals = [total for total in map(uploaded, arms) if total]
    return bool(totals) and max(totals) > _LEAST_UPLOAD_RATIO * min(totals)


def _privacy(comparison: ComparisonResults) -> TextTable:
    def noise(arm: ArmResult) -> str:
        return show(final(arm.runs[0], "noise_multiplier")) if epsilon_spent(arm) else MISSING

    columns = [
        epsilon_column(comparison),
        Column("δ", lambda arm: f"{arm.runs[0].config.privacy.delta:g}" if epsilon_spent(arm) else MISSING),
        Column("Noise multiplier", noise),
        mean_column(comparison, "clip"),
        mean_column(comparison, "clipped"),
    ]
    caption = (
        "In the last round. ε bounds what one run's global models reveal of any one client; tuning, and the runs "
        "of other seeds, are not counted in it."
    )
    return arm_table(comparison, "Privacy", columns, caption)


def _beside_loss(comparison: ComparisonResults) -> list[Metric]:
    """The score that the barriers' tables show beside the loss, if there is any."""
    return [score for score in barrier_scores(comparison.runs) if score.name != "loss"][:1]


def _fusion(comparison: ComparisonResults) -> TextTable:
    scores = _beside_loss(comparison)
    columns = [
        mean_column(comparison, "fusion_loss_barrier", "Loss barrier"),
        mean_column(comparison, "calibrated_fusion_loss_barrier", "Calibrated"),
        *(mean_column(comparison, f"fusion_{one.name}_barrier", f"{one.label} barrier") for one in scores),
        *(mean_column(comparison, f"client_{one.name}") for one in scores),
        mean_column(comparison, "client_loss"),
        mean_column(comparison, "client_distance", digits=2),
    ]
    score = scores[0].noun if scores else "loss"
    caption = (
        "In the last round. A negative barrier means that the averaged model beats its clients. Worse clients also "
        f"make it more negative, so read it with their {score} and their distance from the global model."
    )
    if any("calibrated_fusion_loss_barrier" in arm.values for arm in comparison.arms):
        caption += " Calibrated is the loss barrier without each model's class bias and overconfidence."
    return arm_table(comparison, "Fusion barrier", columns, caption)


def _pairs(comparison: ComparisonResults) -> TextTable:
    columns = [
        mean_column(comparison, "pair_loss_barrier", "Loss barrier"),
        difference_column("pair_loss_barrier"),
        mean_column(comparison, "pair_midpoint_loss_gap"),
    ]
    for score in _beside_loss(comparison):
        columns += [mean_column(comparison, f"pair_{point}_{score.name}") for point in ("end", "midpoint")]
    caption = "In the last round, on the line between two clients. A barrier is never negative; the gap is signed."
    if any(map(is_gossip, comparison.runs)):
        caption += " Under gossip the two are neighbours, before they mix."
    barriers = [last_row_with(run, "barrier").get("barrier") or {} for arm in comparison.arms for run in arm.runs]
    if any(barrier.get("batchnorm") == "re-estimated" for barrier in barriers):
        caption += " BatchNorm statistics are re-estimated at every point."
    return arm_table(comparison, "Barrier between pairs of clients", columns, caption)


def _alignment(comparison: ComparisonResults) -> TextTable:
    columns = [
        mean_column(comparison, "units_moved"),
        mean_column(comparison, "calibrated_loss_barrier"),
        difference_column("calibrated_loss_barrier"),
        mean_column(comparison, "calibrated_midpoint_loss_gap"),
    ]
    runs = [run for arm in comparison.arms for run in arm.runs]
    caption = (
        "The same pairs. Units moved is the share of hidden units that weight matching moves: zero means aligned. "
    )
    if any("calibrated_loss_barrier" in arm.values for arm in comparison.arms):
        caption += (
            "Calibration fits a temperature and class biases at every point, which takes out what label skew adds. "
        )
    caption += moved_notes(runs)
    return arm_table(comparison, "Alignment between pairs of clients", columns, caption.strip())


def _layers(comparison: ComparisonResults) -> TextTable:
    """Empty if no unit moved anywhere."""
    moved = any(any(arm.values.get("units_moved", [])) for arm in comparison.arms)
    names = list(dict.fromkeys(name for arm in comparison.arms for name in arm.values if name.startswith(MOVED_IN)))
    columns = [Column(name.removeprefix(MOVED_IN), mean_column(comparison, name).cell) for name in names if moved]
    caption = "In % of each layer's units."
    if len(columns) > _MOST_LAYERS:
        caption += f" These are the first {_MOST_LAYERS} layers; table.csv has all {len(columns)}."
    return arm_table(comparison, "Units moved by layer", columns[:_MOST_LAYERS], caption)


def _aligned(comparison: ComparisonResults) -> TextTable:
    columns = [
        mean_column(comparison, "aligned_loss_barrier", "Loss barrier"),
        difference_column("aligned_loss_barrier"),
        *(
            mean_column(comparison, f"aligned_midpoint_{score.name}", f"Midpoint {score.noun}")
            for score in _beside_loss(comparison)
        ),
        mean_column(comparison, "aligned_sweeps"),
    ]
    caption = "The same pairs after matching their neurons. Fewer sweeps mean that they were nearer to aligned."
    return arm_table(comparison, "Barrier after alignment", columns, caption)


def _lora(comparison: ComparisonResults) -> TextTable:
    caption = "The adapters' distance from the clients' mean product, over the round's change. The mean of all rounds."
    return arm_table(comparison, "Averaging adapters", [mean_column(comparison, "lora_error")], caption)


def _diagnostics(comparison: ComparisonResults) -> TextTable:
    columns = [
        *([] if comparison.window.tasks else [mean_column(comparison, "dead_share")]),
        mean_column(comparison, "dormant_share"),
        mean_column(comparison, "feature_rank"),
        mean_column(comparison, "curvature_rank"),
        mean_column(comparison, "fisher_rank"),
        mean_column(comparison, "units_reset"),
    ]
    return arm_table(comparison, "Diagnostics", columns, "As last measured. Units reset are summed over the run.")


def _tuning(comparison: ComparisonResults) -> TextTable:
    rows = [
        [
            arm.label if trial is arm.tuning.trials[0] else "",
            in_words(describe(trial.candidate.values)),
            trial.status if trial.score is None else comparison.score.format.text(trial.score, fine=True),
            "chosen" if trial.candidate is arm.tuning.chosen else "",
        ]
        for arm in comparison.arms
        for trial in arm.tuning.trials
    ]
    judged_by = "; ".join(dict.fromkeys(arm.tuning.judged_by for arm in comparison.arms if arm.tuning.judged_by))
    judged_by = judged_by or f"validation {comparison.score.noun}"
    caption = (
        f"Scored by {judged_by}, on {counted(len(comparison.plan.tune_seeds), 'seed')} "
        "that the other tables do not use. The test set plays no part."
    )
    if rounds := comparison.plan.tune_rounds:
        caption += f" Each tuning run had {counted(rounds, 'round')}; a longer run may favour other values."
    return TextTable("Tuning", ["Arm", "Candidate", "Score", "Choice"], rows, caption, text_columns=2)


def _spending() -> list[Column]:
    def column(name: str) -> Column:
        def cell(arm: ArmResult) -> str:
            return METRICS[name].format.text(one.mean if name in arm.values and (one := arm.estimate(name)) else None)

        return Column(METRICS[name].label, cell)

    return [column("bytes_sent"), column("clock"), column("seconds")]
