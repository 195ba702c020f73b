"""See a group's values during the model's own forward pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedalign.neurons.groups import Site
from fedalign.util.kernels import without_cudnn_rnn


class Watch(TorchFunctionMode):
    """A context manager that calls `see(site, values)` as a forward pass reaches each of `sites`.

        with Watch(group.post, see):
            model(inputs)

    Enter it anew for every pass, and run the model in the mode that it was traced in. `values` is a view of shape
    (examples, units, positions...). Editing it in place changes the rest of the pass; to keep it, copy it, since the
    model may overwrite it.
    """

    def __init__(self, sites: Iterable[Site], see: Callable[[Site, Tensor], object]) -> None:
        super().__init__()
        self._see = see
        self._sites: dict[str, dict[int, list[Site]]] = {}
        self._calls: dict[str, int] = {}
        for site in dict.fromkeys(sites):
            self._sites.setdefault(site.function, {}).setdefault(site.call, []).append(site)

    def __enter__(self) -> "Watch":
        self._calls = dict.fromkeys(self._sites, 0)
        return super().__enter__()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name not in self._calls:
            return func(*args, **kwargs)
        sites = self._sites[name].get(self._calls[name], ())
        self._calls[name] += 1
        for site in sites:
            if site.side == "input":
                self._see(site, site.units(args[name == "addmm"] if args else kwargs["input"]))
        result = func(*args, **kwargs)
        for site in sites:
            if site.side == "output":
                self._see(site, site.units(result))
        return result


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Switch the mode, then give every submodule its own back. Meanwhile a recurrent model runs without cuDNN."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        with without_cudnn_rnn(model):
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training
