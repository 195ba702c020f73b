"""Train many clients side by side in one process."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from fedalign.training import streams
from fedalign.training.graphs import EAGER_RUNS, CaptureError, EagerReference
from fedalign.training.hooks import State
from fedalign.training.lane import Lane, LaneResult, LaneTask
from fedalign.training.step import Step
from fedalign.util.kernels import without_benchmarking, without_cudnn_rnn

# PyTorch has 32 streams for a GPU. Lanes that shared one would share cuBLAS's workspace too.
MOST_LANES = 32
# The rest is for replies, scoring, and the graphs of short batches.
_MEMORY_SHARE = 0.5
_BATCHES_BYTES = 64 << 20
# Enough for a capture in each half of FedPNU, even where whole and short batches alternate.
_TRIAL_STEPS = 4 * (EAGER_RUNS + 1)


class Lanes:
    """Lanes, made as they are needed. A client's result depends on neither their number nor the other clients.

    Args:
        new_step: Makes a step with a model of its own.
        example_inputs: A few inputs, on the device that trains.
        count: The most lanes. "auto" is as many as fit the device's free memory where steps are captured, else one.
        deterministic: Whether a captured step must give an eager step's bits, and not only values near them.
        capture: False keeps every step eager.
    """

    def __init__(
        self,
        new_step: Callable[[], Step],
        example_inputs: Tensor,
        count: int | Literal["auto"] = "auto",
        *,
        deterministic: bool = True,
        capture: bool = True,
    ) -> None:
        self._new_step, self._example_inputs, self._deterministic = new_step, example_inputs, deterministic
        self._count, self._fitting = count, MOST_LANES
        self._lanes: list[Lane] = []
        self._checked: set[object] = set()
        self._stream = streams.new_stream(example_inputs.device)
        self.eager_because = "engine.capture is false" if self._stream.can_capture and not capture else ""
        """Why steps are not captured, on a device that could."""
        self.repeats = True
        """False once the start-up check has seen two eager runs of one client differ."""

    def __len__(self) -> int:
        return len(self._lanes)

    @property
    def captured(self) -> bool:
        return self._stream.can_capture and not self.eager_because

    def train(self, tasks: Sequence[LaneTask]) -> list[LaneResult]:
        """The tasks' results, in their order, once all of the device's work on them is done."""
        if not tasks:
            return []
        try:
            if self.captured:
                self._check(tasks)
            with without_benchmarking():
                return _interleave(self._first_lanes(min(self._most(), len(tasks))), tasks)
        except CaptureError as error:
            self.eager_because = str(error)
            self._drop_lanes()
        except BaseException:
            # Nothing of a half-trained client may reach the next.
            self._drop_lanes()
            raise
        return self.train(tasks)

    def personalise(self, task: LaneTask) -> State:
        """The model that the one method of `task` gives its client to use."""
        lane = self._personal_lane
        with torch.no_grad(), without_benchmarking(), without_cudnn_rnn(lane.step.model), lane.stream.session():
            lane.stream.select()
            return lane.personalise(task)

    @cached_property
    def _personal_lane(self) -> Lane:
        # A lane that trains would lose its graphs to a task with other methods and no mask.
        return Lane(self._new_step(), self._stream, self._example_inputs, is_first=True)

    def _drop_lanes(self) -> None:
        # A graph that is collected later frees its stream's cuBLAS workspace, by then another lane's (pytorch#193402).
        lanes, self._lanes = self._lanes, []
        for lane in lanes:
            # After a fault on the device every wait raises, and the first error is the one to report.
            with suppress(RuntimeError):
                lane.graphs.clear()

    def _most(self) -> int:
        most = self._count if self._count != "auto" else self._fitting if self.captured else 1
        return min(most, MOST_LANES) if self._stream.can_capture else most

    def _first_lanes(self, count: int) -> list[Lane]:
        while len(self._lanes) < count:
            step = self._new_step()
            if self._lanes and _addresses(step) & _addresses(self._lanes[0].step):
                # The model's factory hands out the same tensors each time, so clients must take turns.
                self._count = 1
                break
            step.model.train().zero_grad()
            self._lanes.append(
                Lane(step, streams.new_stream(step.device), self._example_inputs, is_first=not self._lanes)
            )
            self._lanes[-1].graphs.enabled = self.captured
            self._lanes[-1].graphs.share_warm_up(self._lanes[0].graphs)
        return self._lanes[:count]

    def _check(self, tasks: Sequence[LaneTask]) -> None:
        """Check each new kind of step: capture it for one client, and compare it with eager steps for another.

        That second client is tried alone, and then beside the first on two lanes.
        """
        kinds: dict[tuple[object, ...], list[LaneTask]] = defaultdict(list)
        for task in tasks:
            methods = tuple(type(sent.method) for sent in task.methods)
            kinds[methods, bool(task.frozen), task.count_activations].append(task)
        for kind, alike in kinds.items():
            if kind not in self._checked:
                self._try(alike[0], alike[:2][-1], side_by_side=len(tasks) > 1)
                self._checked.add(kind)

    def _try(self, first: LaneTask, second: LaneTask, *, side_by_side: bool) -> None:
        held, _ = self._stream.memory()
        [lane] = self._first_lanes(1)
        if not lane.step.optimizer.is_built_in:
            raise CaptureError("an optimiser given by path is not captured")
        if eager_only := [type(sent.method).__name__ for sent in second.methods if not sent.method.capturable]:
            raise CaptureError(f"{eager_only[0]} does not set capturable = True")
        first = replace(first, seed=first.seed + 1, lr=first.lr / 2)
        eager = EagerReference(lambda: _trial([lane], [second], captured=False), exact=self._deterministic)
        self.repeats &= eager.repeats
        _trial([lane], [first], captured=True)
        eager.require(_trial([lane], [second], captured=True))

        now, free = self._stream.memory()
        fitting = len(self._lanes) + _MEMORY_SHARE * free // (max(0, now - held) + _BATCHES_BYTES)
        self._fitting = min(self._fitting, int(fitting))
        if side_by_side and len(pair := self._first_lanes(min(2, self._most()))) == 2:
            # The new lane captures in the first trial, so in the second both only replay, and overlap the most.
            for order in (pair, pair[::-1]):
                beside = _trial(order, [first, second], captured=True)
                try:
                    eager.require(beside, "a client's result beside another differs from its result alone")
                except CaptureError:
                    self._count = 1
                    raise


def _trial(lanes: Sequence[Lane], tasks: Sequence[LaneTask], *, captured: bool) -> list[Tensor]:
    """Train each of `tasks` for a few steps. Returns every tensor that the last task produces."""
    for lane in lanes:
        lane.graphs.enabled = captured
    trained = _interleave(lanes, [replace(task, steps=_TRIAL_STEPS) for task in tasks])[-1]
    parts = [part or {} for outputs in trained.outputs for part in (outputs.keep, outputs.send)]
    tensors = [tensor for part in (trained.weights, trained.activations, *parts) for tensor in part.values()]
    return [*tensors, torch.tensor(trained.tally.means())]


def _interleave(lanes: Sequence[Lane], tasks: Sequence[LaneTask]) -> list[LaneResult]:
    """Take a step on each lane in turn, longest client first, so that all streams stay busy and end together."""
    waiting = deque(sorted(range(len(tasks)), key=lambda index: -tasks[index].steps))
    results: dict[int, LaneResult] = {}

    def work(lane: Lane) -> Generator[None, None, None]:
        while waiting:
            task = tasks[index := waiting.popleft()]
            try:
                results[index] = yield from lane.train(task)
            except Exception as error:
                error.add_note(f"while client {task.client} trained in round {task.round}")
                raise

    with torch.no_grad(), without_cudnn_rnn(lanes[0].step.model), ExitStack() as sessions:
        for lane in lanes:
            sessions.enter_context(lane.stream.session())
        running = deque((lane, work(lane)) for lane in lanes)
        while running:
            lane, steps = running.popleft()
            lane.stream.select()
            if next(steps, "done") != "done":
                running.append((lane, steps))
    return [results[index] for index in range(len(tasks))]


def _addresses(step: Step) -> set[int]:
    return {tensor.data_ptr() for tensor in (*step.weights.values(), *step.model.buffers()) if tensor.numel()}
