"""Run the configured resets on the global model, once a round, after aggregation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fedalign.config.plasticity import RESETS, ResetSettings, ScheduleSettings
from fedalign.errors import InputError, RunError
from fedalign.neurons import Neurons, State, trace
from fedalign.resets.methods import HeadReset, Method, ShrinkPerturb, UnitReset, UserReset
from fedalign.resets.step import Draws, ResetStep, entries_of
from fedalign.seeding import seeded_globals, torch_rng

_USUALLY_BY_TASK = ("interpolate", "shrink-perturb", "head")


@dataclass(frozen=True)
class Outcome:
    """The result of `Resets.apply`: the new `state`, and what was reset in it."""

    state: State
    cleared: dict[str, Tensor]
    """For each parameter that was reset, a mask of the entries whose server moments and variates must be cleared."""
    units_reset: int
    details: dict[str, Any]
    """By reset: the units that it took in each layer, and anything that it skipped."""
    retained: State = field(default_factory=dict)
    """For each tracked tensor, how much of each entry's old value is left in it: 1 if unchanged, 0 if redrawn."""


@dataclass
class _Scheduled:
    name: str
    method: Method
    every: int | None
    """Rounds between resets. None stands for the end of each task."""
    memory: dict[str, Tensor] = field(default_factory=dict)
    is_postponed: bool = False
    """It was due in a round in which no client trained."""

    def is_due(self, round: int, ends_task: bool) -> bool:
        return self.is_postponed or (ends_task if self.every is None else round % self.every == 0)


class Resets:
    """Applies a run's configured resets to the global model, each on its own schedule.

    A reset that cannot act on this model raises InputError; a reset that will miss some layers warns.

    Args:
        settings: The config's `reset` section.
        make_model: Returns a freshly initialised model, drawn from the global random generator.
        example_inputs: A batch of inputs to trace the model with.
        initial_state: The run's first weights.
        seed: The run's seed.
        fraction: The share of clients that train in a round, which sets SNR's default `min_rounds`.
        has_tasks: Whether there is a task stream.
    """

    def __init__(
        self,
        settings: ResetSettings,
        make_model: Callable[[], nn.Module],
        example_inputs: Tensor,
        initial_state: Mapping[str, Tensor],
        *,
        seed: int,
        fraction: float = 1.0,
        has_tasks: bool = True,
    ) -> None:
        self._seed = seed
        self._scheduled: list[_Scheduled] = []
        if not settings.chosen:
            return
        self._initial = {name: tensor.detach().clone() for name, tensor in initial_state.items()}
        self._fresh_model = Draws(make_model, seed).model
        model = self._fresh_model("trace")
        self._trace: Callable[[], Neurons] = cache(lambda: trace(model, example_inputs))
        parameters = dict(model.named_parameters(remove_duplicate=False))
        self._trainable = {name for name, parameter in parameters.items() if parameter.requires_grad}
        self._frozen = set(parameters) - self._trainable
        first_names: dict[int, str] = {}
        self._first_name = {
            name: first_names.setdefault(id(tensor), name) for name, tensor in model.state_dict(keep_vars=True).items()
        }
        for name in settings.chosen:
            options = getattr(settings, name.replace("-", "_")) if name in RESETS else ScheduleSettings()
            every = options.every or settings.every or ("task" if has_tasks and name in _USUALLY_BY_TASK else 1)
            if every == "task" and not has_tasks:
                raise InputError(f'reset {name}: every = "task" never comes without a stream; give a number of rounds')
            method = self._method(name, options, settings.args, fraction)
            self._scheduled.append(_Scheduled(name, method, None if every == "task" else int(every)))

    @property
    def reading_activations(self) -> list[str]:
        """The names of the resets that are ever given the clients' activation counts."""
        return [
            reset.name
            for reset in self._scheduled
            if reset.method.uses_activations or reset.method.observes_every_round
        ]

    def needs_activations(self, round: int, ends_task: bool) -> bool:
        """Whether clients must count activations in `round`; `ends_task` says whether it is a task's last."""
        return any(
            reset.method.observes_every_round or (reset.method.uses_activations and reset.is_due(round, ends_task))
            for reset in self._scheduled
        )

    def apply(
        self,
        round: int,
        state: Mapping[str, Tensor],
        activations: Mapping[str, Tensor] | None,
        *,
        ends_task: bool = False,
        protected: Mapping[str, Tensor] | None = None,
        tracked: Sequence[str] = (),
        trained: bool = False,
    ) -> Outcome | None:
        """Run the resets that are due, and return None if none is. Call it every round, after aggregation.

        Args:
            round: The round's number.
            state: The global model's state. It is not changed.
            activations: The clients' `ActivationCounter.take()` counts, summed, or None if there are none.
            ends_task: Whether this round is a task's last.
            protected: Boolean masks by tensor name. Entries that are true keep their values bit for bit.
            tracked: The tensors to give the outcome's `retained` for.
            trained: Whether any client's update was accepted. If so, missing `activations` are an error. If not, a
                reset that needs them waits for the next round that has some.
        """
        sums = activations if activations and float(activations["examples"]) > 0 else {}
        if trained and not sums and self.needs_activations(round, ends_task):
            raise RunError(
                f"reset {', '.join(self.reading_activations)} needs the clients' activation counts, and the replies of "
                f"round {round} have none; a client mod or a strategy must pass that record on"
            )
        for reset in self._scheduled:
            if sums and reset.method.observes_every_round:
                reset.method.observe(self._step(reset, round, dict(state), sums))
        due = [reset for reset in self._scheduled if reset.is_due(round, ends_task)]
        if not due:
            return None
        kept = {name: mask.to(state[name].device) for name, mask in (protected or {}).items()}
        kept |= {name: torch.ones_like(state[name], dtype=torch.bool) for name in self._frozen}
        result = dict(state)
        details: dict[str, Any] = {}
        marked: dict[str, set[int]] = {}
        whole_units = 0
        retained = {name: torch.ones_like(state[name], dtype=torch.float32) for name in tracked}
        for reset in due:
            step = self._step(reset, round, {name: tensor.detach().clone() for name, tensor in result.items()}, sums)
            reset.is_postponed = reset.method.uses_activations and not sums
            if reset.is_postponed:
                details[reset.name] = {"postponed": "no client trained"}
                continue
            with torch.no_grad(), seeded_globals(self._seed, "reset", reset.name, round, "globals"):
                reset.method.act(step)
            for name, mask in kept.items():
                step.state[name] = torch.where(mask, state[name], step.state[name])
            for name, share in retained.items():
                share.mul_(torch.where(step.state[self._first_name[name]] == result[name], 1, reset.method.retains))
            # A tensor that goes by several names stays one tensor.
            result = {name: step.state[self._first_name[name]] for name in state}
            details[reset.name] = step.details | {"units": {name: len(units) for name, units in step.marked.items()}}
            whole_units += reset.method.whole_units
            for name, indices in step.marked.items():
                marked.setdefault(name, set()).update(indices)
        units = {name: torch.tensor(sorted(indices)) for name, indices in marked.items()}
        for reset in self._scheduled:
            for name, chosen in units.items():
                reset.method.forget(reset.memory, name, chosen)
        cleared = self._cleared(state, result, entries_of(self._trace(), units, state) if units else {}, kept)
        result = {name: tensor if self._first_name[name] == name else tensor.clone() for name, tensor in result.items()}
        return Outcome(result, cleared, whole_units + sum(map(len, marked.values())), details, retained)

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of what the resets keep between rounds, for a checkpoint."""
        saved = {
            f"{reset.name}/{key}": tensor.clone() for reset in self._scheduled for key, tensor in reset.memory.items()
        }
        return saved | {f"{reset.name} postponed": torch.ones(1) for reset in self._scheduled if reset.is_postponed}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        """Restore what the resets keep between rounds from `saved`, a result of `state_dict`."""
        for reset in self._scheduled:
            prefix, reset.is_postponed = f"{reset.name}/", f"{reset.name} postponed" in saved
            reset.memory = {key.removeprefix(prefix): saved[key].clone() for key in saved if key.startswith(prefix)}

    def _method(self, name: str, options: Any, args: Mapping[str, Any], fraction: float) -> Method:
        if name not in RESETS:
            return UserReset(name, args)
        if name == "shrink-perturb":
            return ShrinkPerturb(options, self._trace, self._trainable)
        try:
            neurons = self._trace()
        except InputError as error:
            raise InputError(f'reset.name = "{name}" needs a trace of the layers, and {error}') from error
        if name == "head":
            return HeadReset(neurons, self._trainable, self._initial)
        return UnitReset(name, options, neurons, self._trainable, fraction, self._initial)

    def _step(self, reset: _Scheduled, round: int, state: State, sums: Mapping[str, Tensor]) -> ResetStep:
        def draw() -> State:
            return self._fresh_model(reset.name, round, "fresh").state_dict()

        generator = torch_rng(self._seed, "reset", reset.name, round)
        return ResetStep(round, state, self._initial, generator, reset.memory, self._trace, draw, sums)

    def _cleared(
        self, before: Mapping[str, Tensor], after: State, marked: Mapping[str, Tensor], kept: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The entries whose server state must be cleared: those that changed, and all of each marked unit's."""
        # Momentum would also move a marked unit's weight that was zero already.
        cleared = {}
        for name in filter(self._trainable.__contains__, before):
            mask = before[name] != after[name]
            if name in marked:
                mask |= marked[name]
            if name in kept:
                mask &= ~kept[name]
            if mask.any():
                cleared[name] = mask
        return cleared
