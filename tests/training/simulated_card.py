"""A CUDA card simulated on the CPU, so that fedalign's CUDA path runs where there is no card.

A tensor is "on the card" when its storage is marked. As on a real one, mixing it with a host tensor raises, and so does
a read-back where that is forbidden. Graphs are `RecordedGraph`s, and a `StreamOrder` finds missing waits. It says
nothing of speed or kernels.
"""

import importlib
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from tests.training.recorded_graph import RecordedGraph, tensors
from tests.training.stream_order import RaceError, SimulatedStream, StreamOrder

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
READ_BACKS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "equal", "allclose"}
MAY_MIX = {"copy_", "_foreach_copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}
RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
DRAWS = ("dropout", "rand", "bernoulli", "normal_", "uniform_", "scaled_dot_product_attention")
Generator = torch.Generator


def on_card(tensor):
    return getattr(tensor.untyped_storage(), "on_card", False)


def mark(result):
    for tensor in tensors(result):
        tensor.untyped_storage().on_card = True
    return result


def storages(tree):
    return {id(one): one for one in (tensor.untyped_storage() for tensor in tensors(tree)) if hasattr(one, "on_card")}


@contextmanager
def without_onednn():
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = before


def is_card(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class Card(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.generator, self.generators = Generator(), []
        self.graphs = weakref.WeakSet()
        self.sync_mode, self.held_bytes, self.free_bytes = 0, 0, 1 << 36
        self.read_backs = self.values_read_back = self.captures = self.replays = self.cudnn_rnn_calls = 0
        self.order, self.is_capturing, self.dropped_running = StreamOrder(), False, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name in ("_parse_to", "device", "untyped_storage", "_set_grad_enabled"):
            return func(*args, **kwargs)
        if name in ("to", "cpu"):
            return self._move(name, args[0], args[1:], dict(kwargs))
        given = tensors((args, kwargs))
        here = any(map(on_card, given))
        if name == "__get__" and func.__self__.__name__ == "device":
            return CARD if here else HOST
        if here and name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        if here and name not in MAY_MIX and any(one.dim() and not on_card(one) for one in given):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if name == "__getitem__" and here and not on_card(args[0]):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        if here and name in READ_BACKS:
            self._read_back(args[0])
        self.cudnn_rnn_calls += here and name in RNNS and torch.backends.cudnn.enabled
        if kwargs.get("device") is not None:
            here, kwargs = is_card(kwargs["device"]), kwargs | {"device": HOST}
        if kwargs.get("generator") is not None and here != (kwargs["generator"] in self.generators):
            raise RuntimeError(f"{name}: the generator is on another device")
        draws = here and name.startswith((*DRAWS, *RNNS))
        # oneDNN's fused LSTM has no counterpart on a GPU.
        unfused = without_onednn() if here and name in RNNS else nullcontext()
        with self.drawing(self.generator) if draws else nullcontext(), unfused:
            result = func(*args, **kwargs)
        if here:
            self._queue(name, given, result if name in ("copy_", "_foreach_copy_") else mark(result), args, kwargs)
        return result

    def _queue(self, name, given, result, args=(), kwargs=None):
        read = storages(given)
        written = {key: storage for key, storage in storages(result).items() if key not in read}
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name in ("__setitem__", "__iadd__")
        written |= storages([args[:1] if is_in_place and name != "requires_grad_" else (), (kwargs or {}).get("out")])
        # A view, or a question about a tensor's shape, runs no kernel.
        if written and name != "__get__" and not self.is_capturing:
            self.order.queue(name, read.values(), written.values())

    @contextmanager
    def drawing(self, generator):
        with torch._C.DisableTorchFunction():
            host = torch.get_rng_state()
            torch.set_rng_state(generator.get_state())
        try:
            yield
        finally:
            with torch._C.DisableTorchFunction():
                generator.set_state(torch.get_rng_state())
                torch.set_rng_state(host)

    def _move(self, name, tensor, args, kwargs):
        places = [one for one in (*args, kwargs.get("device")) if isinstance(one, str | torch.device | torch.Tensor)]
        wanted = name == "to" and on_card(tensor)
        for place in places:
            wanted = on_card(place) if isinstance(place, torch.Tensor) else is_card(place)
        if wanted != on_card(tensor) and not kwargs.get("non_blocking"):
            self._read_back(tensor if on_card(tensor) else torch.empty(0))
        args, kwargs = tree_map(lambda value: HOST if is_card(value) else value, (args, kwargs))
        result = tensor.to(*args, **kwargs) if name == "to" else tensor
        if wanted != on_card(tensor) and result is tensor:
            result = tensor.clone()
        if wanted:
            self._queue(name, tensor, mark(result))
        return result

    def _read_back(self, tensor):
        if self.sync_mode:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.order.queue("a read-back", storages(tensor).values(), ())
        self.order.current.synchronize()
        self.read_backs += 1
        self.values_read_back += tensor.numel()


def install(monkeypatch):
    """Make `torch.cuda` answer for a simulated card. Enter the result to use it."""
    card = Card()

    def new_generator(device=HOST):
        generator = Generator()
        card.generators += [generator] * is_card(device)
        return generator

    class Graph:
        def __init__(self):
            self._registered, self._last = [], None
            card.graphs.add(self)

        def register_generator_state(self, generator):
            self._registered.append(generator)

        def capture_begin(self, pool):
            if card.order.current is card.order.default:
                raise RaceError("a graph must be captured on a stream other than the default")
            self._graph, self._generator, card.is_capturing = RecordedGraph(), card.generator, True
            self._states = [(generator, generator.get_state()) for generator in card.generators]
            self._graph.__enter__()

        def capture_end(self):
            self._graph.__exit__(None, None, None)
            self._graph.undo()
            card.is_capturing = False
            self._used = storages([call[1:] for call in self._graph.calls]).values()
            self._written = storages(self._graph.written()).values()
            for generator, state in self._states:
                # A graph finds the default generator itself, and the others only since PyTorch 2.14.
                is_known = torch.__version__ >= "2.14" or generator in (self._generator, *self._registered)
                assert is_known or torch.equal(generator.get_state(), state)
                generator.set_state(state)
            card.captures += 1

        def replay(self):
            card.replays += 1
            self._last = card.order.queue("a graph", self._used, self._written)
            with card.drawing(self._generator):
                self._graph.replay()

        def __del__(self):
            card.dropped_running += self._last is not None and not card.order.is_done(self._last)

    default = SimpleNamespace(
        graphsafe_get_state=lambda: card.generator, graphsafe_set_state=lambda one: setattr(card, "generator", one)
    )
    answers = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "get_device_name": lambda device: "Simulated",
        "is_bf16_supported": lambda including_emulation=True: True,
        "Stream": lambda device: SimulatedStream(card.order),
        "current_stream": lambda device: card.order.current,
        "set_stream": card.order.select,
        "CUDAGraph": Graph,
        "is_current_stream_capturing": lambda: card.is_capturing,
        "graph_pool_handle": lambda: (0, 1),
        "default_generators": [default],
        "get_rng_state": lambda device: card.generator.get_state(),
        "set_rng_state": lambda state, device: card.generator.set_state(state),
        "get_sync_debug_mode": lambda: card.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(card, "sync_mode", mode),
        "memory_reserved": lambda device: card.held_bytes,
        "mem_get_info": lambda device: (card.free_bytes, card.free_bytes),
        "empty_cache": lambda: None,
    }
    # Loaded on first use, and their annotations name the classes that are about to be replaced.
    for module in ("torch._dynamo", "fedalign.simulation.launch", "fedalign.resets", "fedalign.diagnostics"):
        importlib.import_module(module)
    for name, answer in answers.items():
        assert hasattr(torch.cuda, name)
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(torch, "Generator", new_generator)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 0)
    clipping = torch.nn.utils.clip_grad
    grouped = clipping._group_tensors_by_device_and_dtype
    monkeypatch.setattr(
        clipping,
        "_group_tensors_by_device_and_dtype",
        lambda lists: {(lists[0][0].device, kind): group for (_, kind), group in grouped(lists).items()},
    )
    return card
