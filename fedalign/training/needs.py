"""What a strategy, an aggregator or a local method asks of the run. The run takes every shortcut that none forbids."""

import inspect
import pkgutil
from dataclasses import dataclass
from typing import Any

from fedalign.config import Config
from fedalign.config.local import METHOD_CLASSES
from fedalign.config.training import AGGREGATOR_CLASSES
from fedalign.util.imports import load_object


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
        private: A promise, without which `[privacy]` refuses the part. On the server the part uses only the noisy mean,
            and not even which clients trained. On a client it uses only that client's data.
    """

    cpu: bool = False
    whole_state: bool = False
    edits_model: bool = False
    all_replies: bool = False
    features: bool = False
    private: bool = False


class Part:
    """The base class of strategies, aggregators, codecs and local methods, each of which declares its `needs`."""

    needs = Needs()
    _undeclared = Needs(cpu=True, whole_state=True, edits_model=True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A declaration covers its own class's code and its bases', but not what a subclass or a mixin adds.
        if "needs" not in vars(next(kind for kind in cls.__mro__ if "needs" in vars(kind) or _adds_code(kind))):
            cls.needs = cls._undeclared


def parts_of(config: Config) -> list[Any]:
    """The classes or factories of the methods, the aggregator and any strategy of the user's that `config` names."""
    parts = [method_class(name) for name in config.methods]
    parts += [load_object(config.strategy.name, "strategy.name")] if ":" in config.strategy.name else []
    # The mean needs nothing, and importing it would import Flower.
    return parts + ([aggregator_factory(config)] if config.strategy.aggregator != "mean" else [])


def declared_needs(part: Any) -> Needs | None:
    """The needs that the class `part` declares, or None. A Flower strategy or a factory declares none."""
    is_part = isinstance(part, type) and issubclass(part, Part)
    return part.needs if is_part and isinstance(part.needs, Needs) and part.needs is not part._undeclared else None


def method_class(name: str) -> Any:
    """The class that an entry of `local.name` names."""
    if name in METHOD_CLASSES:
        return pkgutil.resolve_name(f"fedalign.methods.{METHOD_CLASSES[name]}")
    return load_object(name, "local.name")


def aggregator_factory(config: Config) -> Any:
    """The class or function that `strategy.aggregator` names."""
    if (name := config.strategy.aggregator) in AGGREGATOR_CLASSES:
        return pkgutil.resolve_name(f"fedalign.strategies.aggregators.{AGGREGATOR_CLASSES[name][0]}")
    return load_object(name, "strategy.aggregator")


def _adds_code(kind: type) -> bool:
    return any(inspect.isroutine(member) and not name.startswith("__") for name, member in vars(kind).items())
