"""Measure the paths between pairs of models, and the details that a report adds."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from fedalign.cli.merging.model_set import Member, ModelSet
from fedalign.cli.merging.outputs import Terminal
from fedalign.fusion import (
    Alignment,
    Curve,
    EnsembleScore,
    Plane,
    UnitsMoved,
    align,
    ensemble,
    layer_barriers,
    loss_plane,
    merge,
    path_curve,
    path_ensemble,
    units_moved,
)
from fedalign.fusion.alignment import mean_moved
from fedalign.fusion.barriers import layer_tensors, path_alphas
from fedalign.fusion.calibration import calibration_examples
from fedalign.fusion.scoring import example_inputs
from fedalign.fusion.states import State
from fedalign.runs.metrics import Metric
from fedalign.training.hardware import true_float32

AS_GIVEN, ALIGNED, REPAIRED = "as given", "aligned", "repaired"
# The layers and the plane take well over a hundred evaluations, and are read for their shape.
DETAIL_EXAMPLES = 250
PLANE_POINTS = 9


@dataclass(frozen=True)
class Pair:
    """The paths between two members, by stage: as given, then aligned and repaired if those were asked for."""

    first: int
    second: int
    curves: dict[str, Curve]
    sweeps: int
    moved: UnitsMoved | None = None

    @property
    def label(self) -> str:
        return f"{self.first + 1}–{self.second + 1}"

    @property
    def last(self) -> Curve:
        return list(self.curves.values())[-1]


@dataclass
class BarrierStudy:
    """Barriers between every pair of `members`, which tables and charts number from 1."""

    members: Sequence[Member]
    method: str
    repair: bool
    split: str
    examples: int
    batchnorm: bool
    asked: list[Metric] = field(default_factory=list)
    """The metrics that the paths hold, besides the loss and the accuracy."""
    pairs: list[Pair] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    aligned: list[State] = field(default_factory=list)
    """Up to the first three members, in the first member's order of units."""

    @property
    def moved(self) -> UnitsMoved | None:
        """Units moved between the models as they were given, averaged over the pairs."""
        pairs = [pair.moved for pair in self.pairs if pair.moved]
        return mean_moved(pairs) if pairs else None

    @property
    def conditions(self) -> str:
        text = f"On {self.examples:,} {self.split} examples. Alignment: {self.method}."
        if self.batchnorm:
            text += " BatchNorm statistics are re-estimated on training data at every point, the ends included."
        return text


@dataclass(frozen=True)
class Details:
    """What only the report shows. The layers and the ensembles are those of the first two members."""

    examples: int
    layers: dict[str, dict[str, float]]
    plane: Plane | None
    corner_labels: list[str]
    ensembles: dict[str, EnsembleScore]
    ensemble_examples: int


@true_float32()
def measure_pairs(
    models: ModelSet,
    terminal: Terminal,
    members: Sequence[Member],
    method: str,
    *,
    repair: bool = False,
    split: str | None = None,
    joint: Sequence[Alignment] | None = None,
    calibrated: bool = False,
) -> BarrierStudy:
    """Measure the path between every pair of `members`: as given, aligned by `method`, and with `repair` repaired.

    Each pair is matched separately, unless `joint` already aligns all the members. `calibrated` adds the calibrated
    curves and units moved.
    """
    settings, split = models.config.barrier, split or models.config.barrier.split
    study = BarrierStudy(
        members, method, repair, split, min(settings.examples, models.data.size(split)), models.has_batchnorm
    )
    study.asked = models.judging.on_paths
    study.aligned.append(members[0].state)
    calibration, examples = models.training_sample, list(models.data.batches(split, stop=settings.examples))
    unscored = calibration_examples(models.config, models.data.size, models.data.batches) if calibrated else None
    pairs, seed = list(itertools.combinations(range(len(members)), 2)), models.config.seed
    points = len(pairs) * (1 + (method != "none") + repair) * len(path_alphas(settings.points))
    with terminal.counting("Paths", examples, points) as batches:
        for first, second in pairs:
            # A state may be on the disk, and is read once for its pair.
            given = dict(members[first].state), dict(members[second].state)
            if joint:
                start, found = joint[first].state, joint[second]
            else:
                start = given[0]
                found = align(models.model, *given, method=method, batches=calibration, seed=seed)
            stages = {AS_GIVEN: given}
            stages |= {ALIGNED: (start, found.state)} if method != "none" else {}
            stages |= {REPAIRED: (start, found.state)} if repair else {}
            curves = {
                stage: path_curve(
                    models.model,
                    *ends,
                    batches,
                    points=settings.points,
                    calibration=calibration,
                    repair=stage == REPAIRED,
                    calibrate_on=unscored,
                    metrics=models.judging.metrics,
                )
                for stage, ends in stages.items()
            }
            moved = units_moved(models.model, *given, batches=calibration, seed=seed) if calibrated else None
            study.pairs.append(Pair(first, second, curves, found.sweeps, moved))
            study.notes = list(found.notes)
            if first == 0 and second < 3:
                study.aligned.append(found.state)
    return study


@true_float32()
def measure_details(models: ModelSet, terminal: Terminal, study: BarrierStudy) -> Details:
    """Measure the layers' barriers, the loss plane and the ensembles for the report of `study`."""
    model, calibration = models.model, models.data.training_sample(DETAIL_EXAMPLES)
    count = min(study.examples, DETAIL_EXAMPLES)
    start, given, aligned = map(dict, (study.members[0].state, study.members[1].state, study.aligned[1]))
    ends = {AS_GIVEN: given} | ({ALIGNED: aligned} if study.method != "none" else {})
    if len(study.aligned) == 3:
        mark = "" if study.method == "none" else " aligned"
        corners, labels = study.aligned, ["1", f"2{mark}", f"3{mark}"]
    else:
        corners, labels = [start, given, aligned], ["1", "2", "2 aligned"]
    passes = len(ends) * 2 * (len(layer_tensors(model, example_inputs(calibration))) + 1) + PLANE_POINTS**2
    with terminal.counting("Report", list(models.data.batches(study.split, stop=count)), passes) as batches:
        layers = {
            stage: layer_barriers(model, start, end, batches, calibration=calibration) for stage, end in ends.items()
        }
        plane = loss_plane(model, corners, batches, points=PLANE_POINTS, calibration=calibration)
    held = models.data.data.at_most(study.examples)
    examples, whole_sample = models.data.batches(study.split, stop=held), models.training_sample
    calibrated = [merge(model, [state], calibration=whole_sample) for state in (start, given)]
    ensembles = {
        "The two ends": ensemble(model, calibrated, examples),
        "The ends and the points between": path_ensemble(
            model, start, aligned, examples, calibration=whole_sample, repair=study.repair
        ),
    }
    return Details(count, layers, plane, labels, ensembles, held)
