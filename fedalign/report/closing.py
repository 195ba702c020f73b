"""The lines that are printed when a run ends."""

from fedalign.report.series import Window, final, guarantee, keeps_local, latest, withheld_note
from fedalign.report.text import counted
from fedalign.runs.metrics import METRICS, SCORES, client_metrics, main_score
from fedalign.runs.record import RunRecord

_BARRIERS = {
    "fusion_loss_barrier": "fusion",
    "pair_loss_barrier": "between clients",
    "calibrated_loss_barrier": "calibrated",
    "aligned_loss_barrier": "aligned",
    "global_loss_barrier": "to global",
}


def closing_lines(run: RunRecord) -> list[str]:
    """The scores of a finished `run`, those of its moving average and its clients, and its last barriers."""
    score, last, window = main_score(run.config), run.metrics[-1], Window.common_to([run])

    def with_mean(path: str) -> str:
        shown, mean = (score.format.text(one, fine=True) for one in (final(run, path), window.last(run, path)))
        return shown if window.length == 1 else f"{shown} (mean of the {window.name()}: {mean})"

    def listed(words: dict[str, str]) -> str:
        values = {METRICS[name]: value for name in words if (value := final(run, METRICS[name].path)) is not None}
        return ", ".join(f"{words[one.name]} {one.format.text(value)}" for one, value in values.items())

    length = f"after {counted(last['round'], 'round')} of {run.config.strategy.name}"
    if score.path not in last:
        lines = [f"Finished {length}. {withheld_note([run])}"]
    elif keeps_local(run.config):
        lines = [f"{score.label} of the clients' own models {length}: {with_mean(score.path)}"]
    else:
        lines = [f"{score.label} {length}: {with_mean(score.path)}"]
    if others := listed({one.name: one.label for one in SCORES[score.name][1:]}):
        lines.append(others)
    if spent := guarantee(run):
        lines.append(f"Privacy: {spent}, with a noise multiplier of {last['noise_multiplier']:g}")
    if (averaged := f"ema_{score.path}") in last:
        lines.append(f"{score.label} of its moving average: {with_mean(averaged)}")
    if by_client := listed({one.name: one.noun for one in client_metrics(score)}):
        lines.append(f"By client: {by_client}")
    if barriers := listed(_BARRIERS):
        lines.append(f"Loss barriers: {barriers}")
    if (share := latest(run, (moved := METRICS["units_moved"]).path)) is not None:
        lines.append(f"{moved.label} between clients: {moved.format.text(share)}")
    return lines
