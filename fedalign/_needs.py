"""What a strategy, an aggregator or a local method asks of the run. The run takes every shortcut that none forbids."""

import inspect
import pkgutil
from dataclasses import dataclass, fields
from typing import Any

from fedalign.config import Config
from fedalign.config.training import _AGGREGATORS
from fedalign.imports import load_object


@dataclass(frozen=True, kw_only=True)
class Needs:
    """A part's requirements, declared on its class. `needs = Needs()` asks for nothing, and is the fastest.

    A subclass that adds code and declares nothing is taken to need whatever its kind of part may.

    Attributes:
        cpu: On the server, tensors on the CPU and messages with Flower's own arrays. Otherwise both stay on the GPU.
        whole_state: Every tensor of the model. Otherwise frozen weights, such as LoRA's backbone, do not travel.
        edits_model: It changes the model that it is given: its tensors in place, or a module's hooks or modes.
        all_replies: For an aggregator: all of a round's updates at once, in `self.updates`.
        features: For a local method: `step.features`.
    """

    cpu: bool = False
    whole_state: bool = False
    edits_model: bool = False
    all_replies: bool = False
    features: bool = False


class Part:
    """The base of whatever declares `needs`."""

    needs = Needs()
    _undeclared = Needs(cpu=True, whole_state=True, edits_model=True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A declaration covers its own class's code and its bases', but not what a subclass or a mixin adds.
        if "needs" not in vars(next(kind for kind in cls.__mro__ if "needs" in vars(kind) or _adds_code(kind))):
            cls.needs = cls._undeclared


def needs_of(config: Config) -> Needs:
    """All that the parts of `config` need, from their classes. A Flower strategy or a factory declares nothing."""
    paths = {"strategy.name": [config.strategy.name], "local.name": config.local.name}
    kinds = [load_object(path, key) for key in paths for path in paths[key] if ":" in path]
    # The mean needs nothing, and importing it would import Flower.
    kinds += [aggregator_factory(config)] if config.strategy.aggregator != "mean" else []
    each = [kind.needs if isinstance(getattr(kind, "needs", None), Needs) else Part._undeclared for kind in kinds]
    return Needs(**{need.name: any(getattr(needs, need.name) for needs in each) for need in fields(Needs)})


def aggregator_factory(config: Config) -> Any:
    """The class or function that `strategy.aggregator` names."""
    if (name := config.strategy.aggregator) in _AGGREGATORS:
        return pkgutil.resolve_name(f"fedalign.strategies.aggregators.{_AGGREGATORS[name][0]}")
    return load_object(name, "strategy.aggregator")


def _adds_code(kind: type) -> bool:
    return any(inspect.isroutine(member) and not name.startswith("__") for name, member in vars(kind).items())
