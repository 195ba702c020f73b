"""What a node of a cluster must have in common with the machine that starts a comparison, to give its results."""

import hashlib
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path

import fedalign
from fedalign.comparison.folder import Outcome
from fedalign.config import Config
from fedalign.config.model import HUBS
from fedalign.errors import InputError

Inputs = list[tuple[Config, dict[str, str | None]]]
"""Configs, each with a digest of everything that it reads, by what an error would call that."""

_LIBRARIES = ("torch", "numpy", "scipy", "flwr")
_EXTRAS = ("timm", "transformers", "peft")


def releases() -> dict[str, str]:
    """The release of fedalign, and of each library that computes for it, with the extras that are in use."""
    return {name: _release(name) for name in ("fedalign", *_LIBRARIES, *filter(sys.modules.get, _EXTRAS))}


def check_releases(expected: Mapping[str, str]) -> None:
    for name, release in expected.items():
        if (own := _release(name)) != release:
            raise InputError(f"it has {name} {own}, and this machine has {release}")


def read_inputs(configs: Iterable[Config]) -> Inputs:
    from fedalign.runs.inputs import Fingerprints
    from fedalign.runs.plugins import plugin_digests

    inputs: Inputs = []
    fingerprints, pretrained = Fingerprints(), {}
    for config in configs:
        model = config.model
        digests: dict[str, str | None] = {f"the code of {name}": one for name, one in plugin_digests(config).items()}
        split = f" or {config.partition.file}" if config.partition.name == "file" else ""
        digests[f"the data set {config.data.name}{split}"] = fingerprints.data(config)
        if model.name in HUBS:
            if (key := config.model_dump_json(include={"data", "model"})) not in pretrained:
                pretrained[key] = _pretrained_digest(config)
            digests[f"the pretrained model {model.pretrained}"] = pretrained[key]
        if model.init:
            digests[f"model.init, {model.init},"] = fingerprints.init(config)
        inputs.append((config, digests))
    return inputs


def check_inputs(expected: Inputs) -> None:
    for (_, theirs), (_, own) in zip(expected, read_inputs(config for config, _ in expected), strict=True):
        if differing := [name for name in theirs | own if theirs.get(name) != own.get(name)]:
            raise InputError(f"{differing[0]} differs there from this machine's")


def hardware_notes(outcomes: Iterable[Outcome]) -> list[str]:
    """A warning if the runs were trained on several models of CPU, or of GPU."""
    used = [outcome.run.summary.get("hardware", {}) for outcome in outcomes if outcome.run]
    cpus = {one["cpu"] for one in used if one.get("device") == "cpu"}
    gpus = {name for one in used for name in one.get("gpus", [])}
    return [
        f"The runs were trained on different {kind}, which may round differently: {'; '.join(sorted(models))}."
        for kind, models in (("CPUs", cpus), ("GPUs", gpus))
        if len(models) > 1
    ]


@cache
def _release(name: str) -> str:
    if name != "fedalign":
        # A machine with no GPU may have the "+cpu" build of the same PyTorch.
        return version(name).partition("+")[0]
    # Checkouts of different commits have the same version number.
    sources = b"".join(map(Path.read_bytes, sorted(Path(fedalign.__file__).parent.rglob("[!.]*.py"))))
    return f"{fedalign.__version__} (source {hashlib.sha256(sources).hexdigest()[:8]})"


def _pretrained_digest(config: Config) -> str:
    """Of the weights that were loaded. Those that are drawn, as a new head's, may round differently on another CPU."""
    from fedalign.models.backbone import weights_fingerprint
    from fedalign.runs.experiment import Experiment

    experiment = Experiment(config)
    first, second = (dict(experiment.seeded_model(draw).named_parameters()) for draw in range(2))
    return weights_fingerprint({name: weight for name, weight in first.items() if weight.equal(second[name])})
