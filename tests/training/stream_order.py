"""Which of a simulated GPU's streams may still be working on each tensor.

Each stream keeps a vector clock: how much of every stream's work is sure to be done before its next call runs. Using
a tensor whose last write is not among that work is a race on a real GPU, however the timing falls here.
"""

from collections import Counter

import torch


class RaceError(BaseException):
    """Not an `Exception`, so that no fallback can hide it."""


class SimulatedStream:
    device, device_index = torch.device("cuda", 0), 0

    def __init__(self, order):
        self._order, self.clock = order, Counter()

    def wait_stream(self, other):
        self.clock |= other.clock

    def synchronize(self):
        self._order.finished |= self.clock


class StreamOrder:
    def __init__(self):
        self.finished = Counter()
        self.default = self.current = SimulatedStream(self)

    def select(self, stream):
        self.current = stream

    def is_done(self, work):
        """Whether the host has waited for `work`, which is what `queue` returned."""
        return self.finished[work[0]] >= work[1]

    def queue(self, name, read, written):
        """Put a kernel on the current stream. `read` and `written` are storages."""
        stream = self.current
        for storage in (*read, *written):
            work = getattr(storage, "written_by", None)
            if work and stream.clock[work[0]] < work[1] and not self.is_done(work):
                raise RaceError(f"{name} uses a tensor that another stream may still be writing")
        stream.clock[stream] += 1
        for storage in written:
            storage.written_by = stream, stream.clock[stream]
        return stream, stream.clock[stream]
