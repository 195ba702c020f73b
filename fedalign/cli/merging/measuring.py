"""Measure the paths between models, and the details that a report adds."""

import itertools
from collections.abc import Sequence

from fedalign.cli.merging.model_set import Member, ModelSet
from fedalign.cli.merging.results import ALIGNED, AS_GIVEN, REPAIRED, Details, Pair, Study
from fedalign.cli.merging.terminal import Terminal
from fedalign.fusion import Alignment, align, ensemble, layer_barriers, loss_plane, merge, path_curve, path_ensemble
from fedalign.fusion.barriers import path_alphas
from fedalign.fusion.landscape import layer_tensors
from fedalign.fusion.moved import units_moved
from fedalign.fusion.scoring import example_inputs
from fedalign.training.hardware import true_float32

# The layers and the plane take well over a hundred evaluations, and are read for their shape.
DETAIL_EXAMPLES = 250
PLANE_POINTS = 9


@true_float32()
def measure_pairs(
    bench: ModelSet,
    terminal: Terminal,
    members: Sequence[Member],
    method: str,
    *,
    repair: bool = False,
    split: str | None = None,
    joint: Sequence[Alignment] | None = None,
    calibrated: bool = False,
) -> Study:
    """Each pair is matched on its own, unless `joint` already aligns all the members.

    `calibrated` adds the calibrated curves and units moved.
    """
    settings, split = bench.config.barrier, split or bench.config.barrier.split
    study = Study(members, method, repair, split, min(settings.examples, bench.size(split)), bench.has_batchnorm)
    study.aligned.append(members[0].state)
    calibration, examples = bench.calibration(), list(bench.batches(split, settings.examples))
    unscored = bench.unscored_examples() if calibrated else None
    pairs, seed = list(itertools.combinations(range(len(members)), 2)), bench.config.seed
    points = len(pairs) * (1 + (method != "none") + repair) * len(path_alphas(settings.points))
    with terminal.counting("Paths", examples, points) as batches:
        for first, second in pairs:
            # A state may be on the disk, and is read once for its pair.
            given = dict(members[first].state), dict(members[second].state)
            if joint:
                start, found = joint[first].state, joint[second]
            else:
                start = given[0]
                found = align(bench.model, *given, method=method, batches=calibration, seed=seed)
            stages = {AS_GIVEN: given}
            stages |= {ALIGNED: (start, found.state)} if method != "none" else {}
            stages |= {REPAIRED: (start, found.state)} if repair else {}
            curves = {
                stage: path_curve(
                    bench.model,
                    *ends,
                    batches,
                    points=settings.points,
                    calibration=calibration,
                    repair=stage == REPAIRED,
                    calibrate_on=unscored,
                )
                for stage, ends in stages.items()
            }
            moved = units_moved(bench.model, *given, batches=calibration, seed=seed) if calibrated else None
            study.pairs.append(Pair(first, second, curves, found.sweeps, moved))
            study.notes = list(found.notes)
            if first == 0 and second < 3:
                study.aligned.append(found.state)
    return study


@true_float32()
def measure_details(bench: ModelSet, terminal: Terminal, study: Study) -> Details:
    model, calibration = bench.model, bench.calibration(DETAIL_EXAMPLES)
    count = min(study.examples, DETAIL_EXAMPLES)
    start, given, aligned = map(dict, (study.members[0].state, study.members[1].state, study.aligned[1]))
    ends = {AS_GIVEN: given} | ({ALIGNED: aligned} if study.method != "none" else {})
    if len(study.aligned) == 3:
        mark = "" if study.method == "none" else " aligned"
        corners, labels = study.aligned, ["1", f"2{mark}", f"3{mark}"]
    else:
        corners, labels = [start, given, aligned], ["1", "2", "2 aligned"]
    passes = len(ends) * 2 * (len(layer_tensors(model, example_inputs(calibration))) + 1) + PLANE_POINTS**2
    with terminal.counting("Report", list(bench.batches(study.split, count)), passes) as batches:
        layers = {
            stage: layer_barriers(model, start, end, batches, calibration=calibration) for stage, end in ends.items()
        }
        plane = loss_plane(model, corners, batches, points=PLANE_POINTS, calibration=calibration)
    held = bench.at_most(study.examples)
    examples, calibration = bench.batches(study.split, held), bench.calibration()
    calibrated = [merge(model, [state], calibration=calibration) for state in (start, given)]
    ensembles = {
        "The two ends": ensemble(model, calibrated, examples),
        "The ends and the points between": path_ensemble(
            model, start, aligned, examples, calibration=calibration, repair=study.repair
        ),
    }
    return Details(count, layers, plane, labels, ensembles, held)
