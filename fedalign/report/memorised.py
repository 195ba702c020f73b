"""Tell when logits were calibrated on examples that the model has memorised, which can make up a barrier."""

import math

from fedalign.config.schema import BarrierSettings
from fedalign.report.series import last_row_with, lookup
from fedalign.report.text import percent
from fedalign.runs.metrics import METRICS
from fedalign.runs.record import Run

ADVICE = 'Set barrier.calibration_split = "test" to fit on held-out examples that are not scored.'
_LEAST_GAP = 0.1


def memorised(settings: BarrierSettings, fitted: float, scored: float, examples: int) -> str:
    """A warning if the accuracy on the `fitted` examples is far above that on the `examples` that were `scored`."""
    # Three standard errors of a difference between two accuracies, at their widest.
    noise = 3 * math.sqrt(0.5 / min(examples, settings.calibration_examples))
    if settings.calibration_split != "train" or not fitted - scored > max(_LEAST_GAP, noise):
        return ""
    return (
        f"Calibrated figures may mislead: they were fitted on training examples with an accuracy of {percent(fitted)}, "
        f"against {percent(scored)} on the scored ones. {ADVICE}"
    )


def memorised_in(run: Run) -> str:
    """That warning for the averaged model of the last round of `run` that measured barriers."""
    row = last_row_with(run, "barrier")
    fitted, scored = lookup(row, "barrier.calibration_accuracy"), lookup(row, METRICS["mean_model_accuracy"].path)
    if fitted is None or scored is None:
        return ""
    return memorised(run.config.barrier, fitted, scored, row["barrier"]["examples"])
