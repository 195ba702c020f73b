"""Add candidates to each arm until its best values have a worse neighbour on either side.

Noise can enclose a poor value. So once all arms of a setting are enclosed, each also tries the values of the arms that
started where it did and ended with a better score, and steps on from there.

An arm steps only when the runs that it goes by have ended, so what it tries follows from their validation scores
alone, and not from the number of cores or from a resume.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fedalign.comparison.folder import Outcomes
from fedalign.comparison.plan import Candidate, Row
from fedalign.comparison.planning.cells import can_step, check_size, make_candidate, row_config
from fedalign.comparison.tuning import Trial, best_trial, choose, has_learnt, is_number, words_of
from fedalign.config import Config
from fedalign.config.keys import upper_bound
from fedalign.errors import InputError
from fedalign.report.text import describe

if TYPE_CHECKING:
    from fedalign.comparison.reuse import Placement

STEPS, WHOLE_STEPS = 8, 3
"""The usual limits on the steps past the given values. A whole number, such as epochs, often multiplies the cost."""
_SIDES = ("lowest", "highest")


def step(value: float, side: str, bound: float) -> float:
    """The next value towards the "lowest" or the "highest" `side`, for a setting that cannot exceed `bound`.

    It doubles or halves the value, or else the value's distance from the bound, whichever moves less.

    Examples:
        >>> step(0.03, "highest", float("inf")), step(0.9, "highest", 1), step(0.9, "lowest", 1), step(5, "lowest", 99)
        (0.06, 0.95, 0.8, 2)
    """
    if isinstance(value, int):
        return value // 2 if side == "lowest" else int(min(2 * value, bound))
    if side == "lowest":
        stepped = max(value / 2, 2 * value - bound) if value < bound else value / 2
    else:
        stepped = min(2 * value, (value + bound) / 2)
    return float(f"{stepped:.12g}")


class Search:
    """Widens the tuning of the comparison that `placement` holds. `check` raises InputError if a cell cannot run."""

    def __init__(self, placement: "Placement", check: Callable[[Config], None]) -> None:
        self._placement, self._plan, self._check = placement, placement.plan, check
        self._open: dict[str, list[Row]] = {}
        for row in self._plan.rows:
            if row.candidates[0].tuning:
                self._open.setdefault(row.group, []).append(row)
        self._considered: set[tuple[str, str]] = set()

    def widen(self, outcomes: Outcomes) -> bool:
        """Add to the plan every candidate that the `outcomes` so far call for. Returns whether there were any."""
        count = len(self._placement.cells)
        for group, rows in list(self._open.items()):
            # A list, so that every row steps even if an earlier one must wait.
            while group in self._open and all([self._enclose(row, outcomes) for row in rows]):  # noqa: C419
                bests = [best_trial(choose(self._plan, row, outcomes).trials) for row in rows]
                scored = [(row, best) for row, best in zip(rows, bests, strict=True) if best]
                wanted = [(row, list(_borrowed(row, best, scored))) for row, best in scored]
                if self._plan.tune_steps == 0 or not sum(self._add(row, values) for row, values in wanted):
                    del self._open[group]
        return len(self._placement.cells) > count

    def _enclose(self, row: Row, outcomes: Outcomes) -> bool:
        """Step `row` as far as the `outcomes` allow. Returns whether it has no more steps to take."""
        while True:
            trials = choose(self._plan, row, outcomes).trials
            # A first value needs both of its neighbours whatever it scores, so the three train side by side.
            if self._add(row, [values for part in _parts(trials) for values in self._first(row, part)]):
                continue
            if any(trial.status in ("failed", "unfinished") for trial in trials):
                return False
            if not self._add(row, [values for part in _parts(trials) for values in self._next(row, part, outcomes)]):
                return True

    def _first(self, row: Row, trials: Sequence[Trial]) -> Iterator[dict[str, Any]]:
        if len(trials) == 1:
            for key in trials[0].candidate.values:
                yield from self._neighbours(row, trials, trials[0].candidate, key, _SIDES)

    def _next(self, row: Row, trials: Sequence[Trial], outcomes: Outcomes) -> Iterator[dict[str, Any]]:
        """The neighbours of the best of `trials`. If none has learnt, their order is noise, so both ends step out."""
        best = best_trial(trials)
        is_lost = best is None or not has_learnt(self._plan, best, outcomes)
        for key, value in trials[0].candidate.values.items():
            if best:
                yield from self._neighbours(row, trials, best.candidate, key, _SIDES)
            if is_lost and type(value) is float:
                lowest, highest = (end(trials, key=lambda one: one.candidate.values[key]) for end in (min, max))
                yield from self._neighbours(row, trials, lowest.candidate, key, ["lowest"])
                if highest.status != "diverged":
                    yield from self._neighbours(row, trials, highest.candidate, key, ["highest"])

    def _neighbours(
        self, row: Row, trials: Sequence[Trial], centre: Candidate, key: str, sides: Sequence[str]
    ) -> Iterator[dict[str, Any]]:
        """The values of `centre` with the next value of `key` on each of the `sides`, within the limit of steps."""
        value = centre.values[key]
        if not is_number(value):
            return
        given = {trial.candidate.values[key] for trial in trials if not trial.candidate.was_found}
        for side in sides:
            axis = sorted(given, reverse=side == "lowest")
            if _is_bound(key, value, side) and (key, side) not in centre.bounds:
                centre.bounds.append((key, side))
            if can_step(row_config(self._plan, row, centre.values), key, axis[-1]):
                usual = WHOLE_STEPS if isinstance(value, int) else STEPS
                for _ in range(usual if self._plan.tune_steps is None else self._plan.tune_steps):
                    axis.append(step(axis[-1], side, upper_bound(key)))
            beyond = [other for other in axis if (other < value if side == "lowest" else other > value)]
            if beyond and (key, side) not in centre.bounds:
                yield centre.values | {key: beyond[0]}

    def _add(self, row: Row, wanted: Sequence[dict[str, Any]]) -> bool:
        """Add those of the `wanted` values that are new to `row` and can run. Returns whether there were any."""
        count = len(row.candidates)
        for values in wanted:
            if (row.label, describe(values)) in self._considered or any(one.values == values for one in row.candidates):
                continue
            self._considered.add((row.label, describe(values)))
            cells: dict[str, Config] = {}
            try:
                candidate = make_candidate(self._plan, row_config(self._plan, row, values), values, cells)
                check_size(len(self._placement.cells) + len(cells))
                is_new = not self._placement.holds(cells[candidate.tuning[0]])
                for name in (candidate.tuning[0], candidate.reported[0]) if is_new else ():
                    self._check(cells[name])
            except InputError as error:
                reason = str(error).removeprefix(f"{row.label}: ")
                self._plan.notes.append(f"{row.label}: tuning did not try {describe(values)} ({reason}).")
                continue
            candidate.was_found = True
            candidate.rename(self._placement.add(cells))
            self._placement.set_outdated_aside()
            if all(one.reported != candidate.reported for one in row.candidates):
                row.candidates.append(candidate)
        return len(row.candidates) > count


def _borrowed(row: Row, best: Trial, rivals: Sequence[tuple[Row, Trial]]) -> Iterator[dict[str, Any]]:
    """The `best` values of `row`, with the numbers of each rival that scored better, for the keys that began alike."""

    def given(row: Row, key: str) -> list[Any]:
        return [one.values.get(key) for one in row.candidates if not one.was_found]

    own = best.candidate.values
    for rival, other in rivals:
        theirs = other.candidate.values
        alike = [
            key for key in own if key in theirs and {*map(repr, given(row, key))} == {*map(repr, given(rival, key))}
        ]
        has_same_words = all(own[key] == theirs[key] for key in alike if not is_number(own[key]))
        if other.merit[0] > best.merit[0] and has_same_words:
            yield own | {key: theirs[key] for key in alike}


def _is_bound(key: str, value: float, side: str) -> bool:
    """Whether `key` can take no positive value further to that `side` than `value`."""
    return value >= upper_bound(key) if side == "highest" else value == 0 or (value == 1 and isinstance(value, int))


def _parts(trials: Sequence[Trial]) -> list[list[Trial]]:
    """The `trials` of each combination of the values that are not numbers. Each optimiser, say, finds its own rate."""
    parts: dict[str, list[Trial]] = {}
    for trial in trials:
        parts.setdefault(repr(words_of(trial.candidate)), []).append(trial)
    return list(parts.values())
