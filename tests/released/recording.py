"""Record what a release is held to. In a checkout of that release, write its `cases.py` and name it:

python -m tests.released.recording COMMIT
"""

import contextlib
import hashlib
import importlib
import json
import os
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import fedalign
from fedalign.comparison import compare
from fedalign.runs.model_files import file_digest
from fedalign.training.hardware import describe
from tests import toys
from tests.released.predicting import outputs_of

ROOT = Path(__file__).parent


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


def _write_lines(file, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    file.write_text(f"{{\n{lines}\n}}\n")


def record(release):
    folder, cases = ROOT / release, cases_of(release)
    torch.set_num_threads(1)
    # A factory's run would save it as its root.
    os.environ.pop("FEDALIGN_DATA", None)
    importlib.import_module(f"tests.released.{release}.make_inputs").write(folder / "inputs")
    with contextlib.chdir(folder), tempfile.TemporaryDirectory() as scratch:
        runs = {case: toys.run(Path(scratch, case), settings) for case, settings in cases.CASES.items()}
        for name, settings in cases.FOLDERS.items():
            longer = shutil.copytree(toys.run(name, settings, {"rounds": 2}).path, Path(scratch, name))
            runs[name] = fedalign.run(longer, {"rounds": 4}, resume=True)
        tensors = {f"{case}|{name}": one for case, run in runs.items() for name, one in models_of(run).items()}
        save_file(tensors, "models.safetensors")
        compare(toys.config(cases.COMPARED), **cases.COMPARISON, out="comparison")
        for name, source in getattr(cases, "CARRIED_ON", {}).items():
            fedalign.run(shutil.copytree(ROOT / source, name), {"rounds": 3}, resume=True)
    lines = {case: toys.without_times(run.metrics)[-1] for case, run in runs.items()}
    machine = {"arithmetic": arithmetic(), "dropout": dropout_draws(), "libraries": libraries()}
    _write_lines(folder / "metrics.json", machine | {"last": lines})
    shutil.rmtree(folder / "comparison/plots")
    for file in [*folder.rglob(".*lock"), *folder.rglob("*.html")]:
        file.unlink()
    for file in folder.glob("*/config.toml"):
        file.write_text(file.read_text().replace(str(folder), ".."))
    for file in folder.glob("*/model.json"):
        file.write_text(file.read_text().replace(f"{folder}/", ""))
        summary = json.loads(file.with_name("summary.json").read_bytes())
        summary["model_digests"][file.name] = file_digest(file)
        file.with_name("summary.json").write_text(json.dumps(summary, indent=2) + "\n")


def stored_runs(release):
    return sorted(file.parent.name for file in (ROOT / release).glob("*/summary.json"))


def record_outputs(release):
    """Record what the release's stored runs predict and export."""
    with contextlib.chdir(ROOT / release), tempfile.TemporaryDirectory() as scratch:
        outputs = {name: outputs_of(name, Path(scratch, name)) for name in stored_runs(release)}
        tensors = {f"{name}|{key}": one.contiguous() for name in outputs for key, one in outputs[name].items()}
        save_file(tensors, "outputs.safetensors")


if __name__ == "__main__":
    record(sys.argv[1])
    record_outputs(sys.argv[1])
