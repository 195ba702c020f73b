"""Record what a release is held to. Write its `cases.py`, put that release first on the path, and name it:

PYTHONPATH=RELEASE:. python -P -m tests.released.recording COMMIT
"""

import contextlib
import dataclasses
import hashlib
import importlib
import inspect
import json
import pkgutil
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch
import typer
from safetensors.torch import load_file, save_file

import fedalign
from fedalign.cli import build_app
from fedalign.comparison import compare
from fedalign.config import Config
from fedalign.config.identity import all_settings
from fedalign.hardware import describe
from tests import toys

ROOT = Path(__file__).parent
# What the manual names, or hands to the user's code, and no package exports.
DOCUMENTED = {
    "fedalign.cli": ["main"],
    "fedalign.clients.client_app": ["app"],
    "fedalign.comparison.results": ["ArmResult"],
    "fedalign.errors": ["DivergedError", "InputError", "RunError", "WorkerLostError"],
    "fedalign.masks": ["Mask"],
    "fedalign.runs.record": ["Run"],
    "fedalign.seeding": ["numpy_rng", "torch_rng"],
    "fedalign.server.app": ["app"],
}


def cases_of(release):
    return importlib.import_module(f"tests.released.{release}.cases")


def arithmetic():
    """A digest of how this machine and PyTorch round. Only where it is the recorded one can bytes be compared."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model, images = toys.normalised_convnet(3), torch.randn(8, 1, 6, 6)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for rough in (False, True):
            with torch.autocast("cpu", enabled=rough):
                model(images).float().log_softmax(1).sum().backward()
            optimizer.step()
    weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
    cpu = describe(torch.device("cpu"))["cpu"]
    return hashlib.sha256(weights + f"{cpu} {torch.__version__}".encode()).hexdigest()[:16]


def dropout_draws():
    """The units that a seeded dropout keeps. Releases of PyTorch draw them differently."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return torch.nn.functional.dropout(torch.ones(16)).nonzero().flatten().tolist()


def libraries():
    return {name: metadata.version(name) for name in ("peft", "timm", "transformers")}


def models_of(run):
    """The tensors of a run's global model, and of its moving average if it has one."""
    average = run.path / "ema.safetensors"
    return toys.weights(run) | {
        f"ema/{name}": one for name, one in (load_file(average) if average.exists() else {}).items()
    }


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def members(kind):
    """The public names that instances of a class have, as far as the class tells."""
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return {*dir(kind), *fields, *getattr(kind, "model_fields", [])}


def public_names():
    """For each module, what it exports or the manual names: a function with its arguments, a class with its members."""
    found = (one.name for one in pkgutil.walk_packages(fedalign.__path__, "fedalign."))
    modules = [importlib.import_module(name) for name in ("fedalign", *found) if not name.endswith("__main__")]
    return {
        name: {one: _shape(getattr(module, one)) for one in getattr(module, "__all__", []) + DOCUMENTED.get(name, [])}
        for module in modules
        if "._" not in (name := module.__name__)
    }


def _shape(value):
    if inspect.isfunction(value):
        return arguments(value)
    if not inspect.isclass(value):
        return None
    ours = [kind for kind in value.__mro__ if kind.__module__.startswith("fedalign")]
    defined = {name for kind in ours for name in (*vars(kind), *vars(kind).get("__annotations__", []))}
    return {
        name: arguments(member) if inspect.isfunction(member := getattr(value, name, None)) else None
        for name in sorted(members(value) & defined)
        if name == "__init__" or not name.startswith(("_", "model_"))
    }


def flags():
    """Each command's options."""
    commands = typer.main.get_command(build_app()).commands
    return {
        name: sorted(flag for option in command.params for flag in option.opts if flag.startswith("-"))
        for name, command in commands.items()
    }


def _write_lines(file, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    file.write_text(f"{{\n{lines}\n}}\n")


def record(release):
    folder, cases = ROOT / release, cases_of(release)
    torch.set_num_threads(1)
    importlib.import_module(f"tests.released.{release}.make_inputs").write(folder / "inputs")
    with contextlib.chdir(folder), tempfile.TemporaryDirectory() as scratch:
        runs = {case: toys.run(Path(scratch, case), settings) for case, settings in cases.CASES.items()}
        for name, settings in cases.FOLDERS.items():
            longer = shutil.copytree(toys.run(name, settings, {"rounds": 2}).path, Path(scratch, name))
            runs[name] = fedalign.run(longer, {"rounds": 4}, resume=True)
        tensors = {f"{case}|{name}": one for case, run in runs.items() for name, one in models_of(run).items()}
        save_file(tensors, "models.safetensors")
        compare(toys.config(cases.COMPARED), **cases.COMPARISON, out="comparison")
    lines = {case: toys.without_times(run.metrics)[-1] for case, run in runs.items()}
    machine = {"arithmetic": arithmetic(), "dropout": dropout_draws(), "libraries": libraries()}
    _write_lines(folder / "metrics.json", machine | {"last": lines})
    _write_lines(folder / "names.json", public_names())
    _write_lines(folder / "settings.json", {"flags": flags(), "defaults": all_settings(Config())})
    shutil.rmtree(folder / "comparison/plots")
    for file in [*folder.rglob(".*lock"), *folder.rglob("*.html")]:
        file.unlink()
    for file in folder.glob("*/config.toml"):
        file.write_text(file.read_text().replace(str(folder), ".."))


if __name__ == "__main__":
    record(sys.argv[1])
