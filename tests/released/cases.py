"""What a release is held to. To record it, put that release first on the path and name a new folder:

PYTHONPATH=RELEASE:. python -P -m tests.released.cases tests/released/COMMIT
"""

import hashlib
import importlib
import inspect
import json
import pkgutil
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import fedalign
from fedalign.comparison import compare
from fedalign.hardware import describe
from tests import toys

CONVNET = {"model.name": "tests.toys:normalised_convnet"}
RESNET = {"model.name": "resnet20", "model.width": 2, "model.depth": 1}
PFN, PNU = {"strategy.name": "fedpfn"}, {"strategy.name": "fedpnu"}
ADAM = {"client.optimizer": "adam", "client.lr": 0.003}
TASKS = {"stream.rounds_per_task": 2, "rounds": 4}
CASES = {
    "fedavg": {"client.lr_decay": 0.9, "client.epochs": 2, "barrier.every": 3},
    "fedpfn-prox": PFN | {"strategy.correction": "prox", "strategy.prox_mu": 0.3},
    "fedpnu-scaffold-layers": PNU | {"strategy.correction": "scaffold", "strategy.mask_layers": ["fc2"]},
    "feddyn-yogi": PFN | {"strategy.correction": "feddyn", "strategy.aggregator": "fedyogi", "strategy.fraction": 0.5},
    "prune-l2-init": PFN | {"strategy.mask_every": 0, "strategy.prune": True, "client.regularizer": "l2-init"},
    "l2-median": {"client.regularizer": "l2", "client.regularizer_layers": "fc*", "strategy.aggregator": "median"},
    "wasserstein": CONVNET | {"client.regularizer": "wasserstein", "strategy.name": "scaffold"},
    "adam-dropout": PNU | ADAM | {"model.dropout": 0.3, "model.norm": "layer"},
    "demanding": toys.DEMANDING | {"data.augment": ["crop", "flip"], "barrier.every": 3, "barrier.align": "weight"},
    "lone-example": CONVNET | {"partition.name": "iid", "client.batch_size": 29, "client.momentum": 0.0},
    "resnet-cbp": RESNET | PFN | {"reset.name": "cbp", "reset.cbp.maturity": 1, "reset.cbp.fraction": 0.3},
    "permuted-snr": TASKS | {"stream.name": "permuted", "reset.name": ["snr", "redo"], "reset.redo.tau": 0.6},
    "noisy-shrink": TASKS | {"stream.name": "noisy", "reset.name": "shrink-perturb", "strategy.name": "feddyn"},
    "pairs-interpolate": TASKS | {"stream.name": "class-pairs", "reset.name": "interpolate", "diagnostics.every": 4},
    "independent": PFN | {"client.independent_init": True, "rounds": 1, "strategy.correction": "prox"},
    "tied-pruned": PFN | {"model.name": "tests.toys:Awkward", "strategy.mask_every": 0, "strategy.prune": True},
    "bfloat16": PFN | {"engine.precision": "bfloat16", "client.steps": 5, "strategy.dropout": 0.3},
    "flower": PFN
    | {"strategy.aggregator": "flwr.serverapp.strategy:FedProx", "strategy.aggregator_args.proximal_mu": 0.2},
}
# Kept as whole folders, two rounds in.
FOLDERS = {
    "scaffold": toys.DEMANDING | {"partition.clients": 3},
    "feddyn": {"strategy.name": "feddyn", "client.regularizer": "l2-init", "model.width": 4, "reset.name": "snr"},
}
COMPARISON = {"vary": {"strategy.name": ["fedavg", "fedpnu"]}, "tune": {"client.lr": [0.01, 0.1]}}
COMPARED = {"rounds": 2, "model.width": 4, "engine.workers": 1}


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


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def public_names():
    """For each module, what it defines: a function with its arguments, a class with its methods' arguments."""
    modules = {}
    for found in pkgutil.walk_packages(fedalign.__path__, "fedalign."):
        if not found.name.endswith("__main__"):
            module = importlib.import_module(found.name)
            source = inspect.getsource(module) if Path(module.__file__).stat().st_size else ""
            modules[found.name] = {
                name: _shape(value)
                for name, value in vars(module).items()
                if not name.startswith("_")
                and any(
                    f"\n{start}" in source
                    for start in (f"def {name}(", f"class {name}(", f"class {name}:", f"{name} =", f"{name}: ")
                )
            } | dict.fromkeys(getattr(module, "__all__", []))
    return modules


def _shape(value):
    if inspect.isfunction(value):
        return arguments(value)
    if inspect.isclass(value) and value.__module__.startswith("fedalign"):
        return {
            name: arguments(getattr(value, name)) if inspect.isfunction(member) else None
            for name, member in vars(value).items()
            if (name == "__init__" or not name.startswith(("_", "model_")))
            and isinstance(member, (type(_shape), property))
        }
    return None


def record(folder):
    folder.mkdir()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        runs = {case: toys.run(Path(scratch, case), settings) for case, settings in CASES.items()}
        tensors = {f"{case}|{name}": one for case, run in runs.items() for name, one in toys.weights(run).items()}
        save_file(tensors, folder / "models.safetensors")
    lines = {case: toys.without_times(run.metrics)[-1] for case, run in runs.items()}
    metrics = {"arithmetic": arithmetic(), "dropout": dropout_draws(), "last": lines}
    (folder / "metrics.json").write_text(json.dumps(metrics) + "\n")
    names = ",\n".join(f"{json.dumps(module)}: {json.dumps(found)}" for module, found in public_names().items())
    (folder / "names.json").write_text(f"{{\n{names}\n}}\n")
    for name, settings in FOLDERS.items():
        toys.run(folder / name, settings, {"rounds": 2})
    compare(toys.config(COMPARED), **COMPARISON, seeds=1, out=folder / "comparison")
    shutil.rmtree(folder / "comparison/plots")
    for file in [*folder.rglob(".*lock"), *folder.glob("comparison/*.*")]:
        if file.name != "comparison.json":
            file.unlink(missing_ok=True)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
