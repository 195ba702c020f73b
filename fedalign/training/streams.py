"""Where a lane's work is queued. Every CUDA call that lanes make is in this file."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedalign.seeding import GlobalGenerators


class Captured(NamedTuple):
    """A function that runs a graph again, and the tensors that the graph then fills."""

    replay: Callable[[], None]
    outputs: list[Tensor]


class LaneStream:
    """A lane's queue of work on `device`, and its own random state. This base class runs each call at once."""

    can_capture = False
    # The lane that has the global generators now, and their state before any lane took them.
    _holder: "LaneStream | None" = None
    _callers_states: Any = None

    def __init__(self, device: torch.device) -> None:
        self.device, self._globals = device, GlobalGenerators(device)
        self._seed, self._saved, self._is_due = 0, None, True

    @contextmanager
    def session(self) -> Iterator[None]:
        """Queue work after the caller's. On leaving, wait for that work and put the global generators back."""
        try:
            yield
        finally:
            if LaneStream._holder is not None:
                self._globals.restore(LaneStream._callers_states)
            LaneStream._holder = None

    def select(self) -> None:
        """Queue the calls that follow here."""

    def seed(self, seed: int) -> None:
        """Start this lane's random draws afresh."""
        # Seeding three generators takes as long as a small step, and a captured step never uses them.
        self._seed, self._saved, self._is_due = seed, None, True

    def take_generators(self) -> None:
        """Make the global generators this lane's, for dropout and other code that takes none."""
        holder = LaneStream._holder
        if holder is None:
            LaneStream._callers_states = self._globals.states()
        elif holder is not self and not holder._is_due:
            holder._saved = holder._globals.states()
        if self._is_due or (holder is not self and self._saved is None):
            self._globals.seed(self._seed)
        elif holder is not self:
            self._globals.restore(self._saved)
        LaneStream._holder, self._is_due = self, False

    def host_draws(self) -> object:
        """The state of the host's generators. A change shows a draw that a graph would not repeat."""
        python, (_, keys, position, *_), on_cpu, _ = GlobalGenerators().states()
        return python, keys.tobytes(), position, self.device.type != "cpu" and on_cpu.numpy().tobytes()

    @contextmanager
    def without_read_backs(self) -> Iterator[None]:
        """Raise at a call that waits for the device."""
        yield

    def capture(self, function: Callable[[], list[Tensor]], generators: Sequence[torch.Generator]) -> Captured:
        """Record `function`'s work, without doing it. It may draw from `generators` and from the global one."""
        raise NotImplementedError

    def release(self) -> None:
        """The graphs captured so far will not be run again."""

    def memory(self) -> tuple[int, int]:
        """The bytes that this process holds on the device, and those still free there."""
        raise NotImplementedError


class CudaStream(LaneStream):
    """A CUDA stream with a generator of its own, on which steps can be captured."""

    can_capture = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.device("cpu"))
        self.device, self._stream, self._generator = device, torch.cuda.Stream(device), torch.Generator(device)
        self._default = torch.cuda.default_generators[self._stream.device_index]
        self._pool: Any = None

    @contextmanager
    def session(self) -> Iterator[None]:
        caller, generator = torch.cuda.current_stream(self.device), self._default.graphsafe_get_state()
        self._stream.wait_stream(caller)
        try:
            with super().session():
                yield
        finally:
            torch.cuda.set_stream(caller)
            self._default.graphsafe_set_state(generator)
            self._stream.synchronize()

    def select(self) -> None:
        torch.cuda.set_stream(self._stream)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._generator.manual_seed(seed)

    def take_generators(self) -> None:
        super().take_generators()
        # The default generator then shares this state, and a graph captured meanwhile keeps drawing from it.
        self._default.graphsafe_set_state(self._generator)

    @contextmanager
    def without_read_backs(self) -> Iterator[None]:
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def capture(self, function: Callable[[], list[Tensor]], generators: Sequence[torch.Generator]) -> Captured:
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < "2.14":
            for generator in generators:
                graph.register_generator_state(generator)
        # A lane's graphs never overlap and their outputs are copied at once, so they share one pool of memory.
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        # Collecting an old graph in the middle of a capture would spoil it.
        collects = gc.isenabled()
        gc.disable()
        try:
            graph.capture_begin(self._pool)
            outputs = function()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        finally:
            if collects:
                gc.enable()
        graph.capture_end()
        return Captured(graph.replay, outputs)

    def release(self) -> None:
        self._stream.synchronize()
        self._pool = None

    def memory(self) -> tuple[int, int]:
        return torch.cuda.memory_reserved(self.device), torch.cuda.mem_get_info(self._stream.device)[0]


_KINDS: dict[str, type[LaneStream]] = {"cuda": CudaStream}


def new_stream(device: torch.device) -> LaneStream:
    return _KINDS.get(device.type, LaneStream)(device)


def can_capture(device: torch.device) -> bool:
    return _KINDS.get(device.type, LaneStream).can_capture
