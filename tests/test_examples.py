"""The files in examples/ do what they say."""

import ast
import os
import shlex
import subprocess
import sys

import pytest

import fedalign
from fedalign.cli import main
from fedalign.simulation.result import load_run
from tests.test_docs import succeed
from tests.toys import ROOT

PLUGINS = ROOT / "examples/plugins"


@pytest.fixture
def command_of(tmp_path, monkeypatch):
    """Makes the plug-ins importable, and returns the command in the docstring of one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(PLUGINS)])

    def read(name):
        docstring = ast.get_docstring(ast.parse((PLUGINS / f"{name}.py").read_text(encoding="utf-8")))
        return shlex.split(docstring.partition("    fedalign ")[2].replace("\\\n", ""))

    return read


def test_each_plugin_runs_and_changes_the_model(command_of):
    commands = {"plain": ["run", "quickstart"]} | {file.stem: command_of(file.stem) for file in PLUGINS.glob("*.py")}
    for name, command in commands.items():
        succeed([*command, "--out", name], "barrier.every=0")
    assert len({load_run(name).model_path.read_bytes() for name in commands}) == 6
    assert load_run("my_codec").metrics[0]["bytes_up"] < load_run("plain").metrics[0]["bytes_up"] / 10
    for name in ("my_prototypes", "my_clients"):
        fedalign.run(name, {"rounds": 1, "engine.workers": 2}, out=f"{name}-resumed")
        resumed = fedalign.run(name, {"engine.lanes": 3}, out=f"{name}-resumed", resume=True)
        assert resumed.model_path.read_bytes() == load_run(name).model_path.read_bytes()


def test_flowers_clipping_is_refused_without_its_mod(command_of):
    with pytest.raises(SystemExit, match="2"):
        main(command_of("my_clipping")[:-2])


def test_the_slurm_script_starts_ray_on_every_node_and_then_compares(tmp_path):
    (programs := tmp_path / ".venv/bin").mkdir(parents=True)
    (programs / "activate").write_text(f'PATH="{programs}:$PATH"')
    stand_ins = dict.fromkeys(["ray", "srun", "fedalign"], 'echo "${0##*/} $* ($RAY_ADDRESS)"')
    for name, body in (stand_ins | {"scontrol": "printf 'a\\nb\\nab\\n'", "python": "true"}).items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    job = {"SLURMD_NODENAME": "a", "SLURM_CPUS_PER_TASK": "3", "SLURM_JOB_NUM_NODES": "3"}
    job |= {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    output = subprocess.check_output(["bash", ROOT / "examples/slurm.sh"], cwd=tmp_path, env=job, text=True)
    compare, head, *others = sorted(output.splitlines())
    assert compare.startswith("fedalign compare") and compare.endswith("(a:6379)")
    assert head.startswith("ray start --head --port=6379") and "--num-cpus=3 --num-gpus=0" in head
    assert [line.split()[4:8] for line in others] == [
        [f"--nodelist={node}", "ray", "start", "--address=a:6379"] for node in ("ab", "b")
    ]
