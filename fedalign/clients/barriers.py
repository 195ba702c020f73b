"""What is measured for a round's barriers: a model's scores, and the path between two models."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from fedalign import fusion
from fedalign.clients.messages import State
from fedalign.config.schema import BarrierSettings
from fedalign.fusion.calibration import CalibrationExamples, raw_and_calibrated_scores
from fedalign.fusion.scoring import Batches, Score
from fedalign.seeding import derive_seed
from fedalign.training import objective_of
from fedalign.training.metrics import Metrics


@dataclass(frozen=True)
class BarrierScorer:
    """Measures `model`, with whatever weights it then holds. Each result is ready for JSON."""

    model: nn.Module
    settings: BarrierSettings
    seed: int
    examples: Batches
    """The examples that every point is scored on."""
    training_sample: Batches
    """Training examples for matching, and for estimating BatchNorm's statistics."""
    calibration: CalibrationExamples
    """The examples that logits are calibrated on."""
    metrics: Metrics = field(default_factory=Metrics)

    def own_metrics(self) -> dict[str, float]:
        """What a client reports of its own model: the raw and the calibrated scores."""
        scores = zip(("own", "own_calibrated"), self._scores(calibrated=True), strict=True)
        left_out = () if objective_of(self.model).has_accuracy else ("accuracy",)
        figures = ((name, key, value) for name, score in scores if score for key, value in score.figures.items())
        return {f"{name}_{key}": value for name, key, value in figures if key not in left_out}

    def score(self, *, calibrated: bool) -> dict[str, Any]:
        """The model's scores, and under "calibrated" those of its calibrated logits, if they are asked for."""
        raw, fitted = self._scores(calibrated=calibrated)
        return as_record(raw) | ({"calibrated": as_record(fitted)} if fitted else {})

    def path(self, job: dict[str, Any], start: State, end: State) -> dict[str, Any]:
        """Measure the path from `start` to `end`, aligned, calibrated and with units moved as `job` asks."""
        model, settings, sample = self.model, self.settings, self.training_sample
        seed = derive_seed(self.seed, "align", job["round"], *job["clients"])
        found: dict[str, Any] = {}
        if job["align"]:
            aligned = fusion.align(model, start, end, method=settings.align, batches=sample, seed=seed, progress=False)
            end, found["sweeps"] = aligned.state, aligned.sweeps
        curve = fusion.path_curve(
            model,
            start,
            end,
            self.examples,
            points=settings.points,
            calibration=sample if fusion.has_batchnorm(model) else None,
            calibrate_on=self.calibration if job.get("calibrated") else None,
            metrics=self.metrics,
        )
        if curve.calibrated:
            found["calibrated"] = {"loss": curve.calibrated.loss, "accuracy": curve.calibrated.accuracy}
        if job.get("units-moved"):
            found["units_moved"] = asdict(fusion.units_moved(model, start, end, batches=self.examples, seed=seed))
        return {"alphas": curve.alphas, **curve.figures, **found}

    def _scores(self, *, calibrated: bool) -> tuple[Score, Score | None]:
        if fusion.has_batchnorm(self.model):
            fusion.reestimate_batchnorm(self.model, self.training_sample)
        fitted = self.calibration if calibrated else None
        return raw_and_calibrated_scores(self.model, self.examples, fitted, self.metrics)


def as_record(score: Score) -> dict[str, Any]:
    """The figures of `score`, and its number of examples."""
    return score.figures | {"examples": score.examples}
