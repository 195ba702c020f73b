"""The lines that are printed when a run ends."""

from fedalign.report.memorised import memorised_in
from fedalign.report.series import LAST_ROUNDS, Window, final, guarantee, keeps_local, latest
from fedalign.runs.metrics import METRICS, SCORES, client_metrics, main_score
from fedalign.runs.record import Run

_BARRIERS = {
    "fusion_loss_barrier": "fusion",
    "pair_loss_barrier": "between clients",
    "calibrated_loss_barrier": "calibrated",
    "aligned_loss_barrier": "aligned",
    "global_loss_barrier": "to global",
}


def closing_lines(run: Run) -> list[str]:
    """The scores of a finished `run`, those of its moving average and its clients, and its last barriers."""
    score, summary, last = main_score(run.config), run.summary, run.metrics[-1]

    def with_mean(value: float | None, mean: float | None) -> str:
        shown, mean_shown = (score.format.text(one, fine=True) for one in (value, mean))
        return shown if mean is None else f"{shown} (mean of the last {LAST_ROUNDS}: {mean_shown})"

    def listed(words: dict[str, str]) -> str:
        values = {METRICS[name]: value for name in words if (value := final(run, METRICS[name].path)) is not None}
        return ", ".join(f"{words[one.name]} {one.format.text(value)}" for one, value in values.items())

    reached = with_mean(summary[score.name], summary[f"{score.name}_last5"])
    lines = [f"{score.label} after {summary['rounds']} rounds of {run.config.strategy.name}: {reached}"]
    if keeps_local(run):
        lines[0] += ", with the clients' mean of the layers that they keep"
    if others := listed({one.name: one.label for one in SCORES[score.name][1:]}):
        lines.append(others)
    if spent := guarantee(run):
        lines.append(f"Privacy: {spent}, with a noise multiplier of {last['noise_multiplier']:g}")
    if (averaged := f"ema_{score.path}") in last:
        mean = Window(LAST_ROUNDS, tasks=False).last(run, averaged)
        lines.append(f"{score.label} of its moving average: {with_mean(final(run, averaged), mean)}")
    if by_client := listed({one.name: one.noun for one in client_metrics(score)}):
        lines.append(f"By client: {by_client}")
    if barriers := listed(_BARRIERS):
        lines.append(f"Loss barriers: {barriers}")
    if warning := memorised_in(run):
        lines.append(warning)
    if (share := latest(run, (moved := METRICS["units_moved"]).path)) is not None:
        lines.append(f"{moved.label} between clients: {moved.format.text(share)}")
    return lines
