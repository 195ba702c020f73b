"""Build the wheel from the sdist, check what both hold, and use it outside the checkout.

    python .ci/check_wheel.py [--git] [--fresh]

The new environment borrows this one's dependencies, which saves installing PyTorch again; --fresh installs them too.
--git installs the checkout's last commit by its git URL instead of the wheel.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(*command: object, **options: object) -> None:
    subprocess.run([str(word) for word in command], check=True, **options)


def build(folder: Path) -> Path:
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    [wheel], [sdist] = folder.glob("*.whl"), folder.glob("*.tar.gz")
    files = [file for name in ("fedalign", "configs") for file in (ROOT / name).rglob("*") if file.is_file()]
    sources = {file.relative_to(ROOT).as_posix() for file in files if "__pycache__" not in file.parts}
    with tarfile.open(sdist) as archive:
        if missing := sources - {name.partition("/")[2] for name in archive.getnames()}:
            sys.exit(f"the sdist lacks {sorted(missing)}")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    if odd := packed ^ {f"fedalign/{name.removeprefix('fedalign/')}" for name in sources}:
        sys.exit(f"the wheel and the package differ in {sorted(odd)}")
    return wheel


def install(requirement: object, environment: Path, *, fresh: bool) -> None:
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    if not fresh:
        # A plain path: the .pth files there, and so the editable install, are not read.
        [packages] = environment.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    options = [] if fresh else ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "-q", *options, requirement)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true")
    parser.add_argument("--fresh", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        requirement = f"git+{ROOT.as_uri()}" if arguments.git else build(scratch / "dist")
        install(requirement, scratch / "env", fresh=arguments.fresh)
        variables = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "RAY_ADDRESS")}
        outside = {"cwd": scratch, "env": variables | {"FEDALIGN_CACHE": str(scratch / "cache")}}
        fedalign, short = scratch / "env/bin/fedalign", ("--set", "rounds=1")
        run(fedalign, "demo", "--seeds", 1, *short, **outside)
        for engine in ("local", "flower"):
            run(fedalign, "run", "quickstart", *short, "--set", f"engine.name={engine}", "--out", engine, **outside)
        if len({(scratch / engine / "model.safetensors").read_bytes() for engine in ("local", "flower")}) != 1:
            sys.exit("the two engines gave different models")
    print("The installed package works.")


if __name__ == "__main__":
    main()
