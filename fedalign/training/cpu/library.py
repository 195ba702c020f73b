"""Compile the C kernels once for each kind of machine, keep them in the cache, and load them."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from fedalign.data.limits import cache_folder
from fedalign.util.files import replacing, write_text

_FLAGS = ("-O2", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC")
# Never `-march=native`: a library's name in a shared cache must say which instructions it holds.
_X86_FLAGS = {
    "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"),
    "AVX2": ("-mavx2", "-mfma"),
}


class BuildError(Exception):
    """This machine cannot compile or load the kernels."""


def source() -> str:
    """The kernels' C code."""
    return Path(__file__).with_name("kernels.c.md").read_text(encoding="utf-8").split("```c\n")[1].split("```")[0]


def instructions() -> str:
    """The vector instructions that the kernels use here: those that PyTorch uses, or Arm's NEON."""
    return "NEON" if platform.machine() in ("aarch64", "arm64") else torch.backends.cpu.get_cpu_capability()


def fault() -> str:
    """Why the kernels cannot run here. Empty if they can."""
    return str(found) if isinstance(found := _attempt(), BuildError) else ""


def loaded() -> ctypes.CDLL:
    """The kernels. Raises BuildError if they cannot run here."""
    if isinstance(found := _attempt(), BuildError):
        raise found
    return found


def load(vectors: str) -> ctypes.CDLL:
    """Load the kernels for the instructions `vectors`, after compiling them with `$CC` if the cache lacks them."""
    if os.name != "posix" or vectors not in (*_X86_FLAGS, "NEON"):
        raise BuildError("they need Linux or macOS, and a CPU with AVX2, AVX-512 or NEON")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, *_FLAGS, *_X86_FLAGS.get(vectors, ())]
    recipe = source(), command, platform.system(), platform.machine(), platform.libc_ver()
    name = f"{vectors.lower()}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.so"
    kept = cache_folder() / "kernels" / name
    with suppress(OSError):
        return _open(kept)
    if not compiler or not shutil.which(compiler[0]):
        raise BuildError(f"there is no C compiler called {shlex.join(compiler[:1])}; install GCC or Clang, or set CC")
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, name)
            ended = subprocess.run([*command, "-xc", "-", "-o", built], input=source(), capture_output=True, text=True)
            if ended.returncode:
                raise BuildError(f"{compiler[0]} failed: {' '.join(ended.stderr.split())[:300]}")
            # A cache that cannot be written, or that may hold no programs, only costs a compile for each process.
            with suppress(OSError):
                kept.parent.mkdir(parents=True, exist_ok=True)
                with replacing(kept) as scratch:
                    shutil.copyfile(built, scratch)
                write_text(kept.with_suffix(".sha256"), _digest(built))
                return _open(kept)
            return ctypes.CDLL(str(built))
    except OSError as error:
        raise BuildError(str(error)) from None


def _open(file: Path) -> ctypes.CDLL:
    # Loading a library that was cut short would end the process.
    if _digest(file).encode() != file.with_suffix(".sha256").read_bytes():
        raise OSError(f"{file} is damaged")
    return ctypes.CDLL(str(file))


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


@cache
def _attempt() -> ctypes.CDLL | BuildError:
    try:
        return load(instructions())
    except BuildError as error:
        return error
