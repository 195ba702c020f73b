"""The cores and memory that this process may use, within the limits of a container or a scheduler such as Slurm."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROCESS = Path("/proc/self")


def core_count() -> int:
    """The cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, round(min(cores, cpu_limit() or cores)))


def memory_bytes() -> int:
    """The memory that this process may use."""
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(size, memory_limit() or size)


def memory_limit() -> int | None:
    """The bytes past which this process and its siblings are killed, or None if no control group says."""
    limits = [_numbers(group / name) for group in _groups("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    return min((limit[0] for limit in limits if limit), default=None)


def cpu_limit() -> float | None:
    """How many cores' time this process and its siblings get, or None if no control group says."""
    quotas = [
        _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        for group in _groups("cpu")
    ]
    return min((quota[0] / quota[1] for quota in quotas if len(quota) == 2), default=None)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of each above it, whose limits all apply, in versions 1 and 2."""
    own: dict[str, Path] = {}
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), Path(path))
    for line in _lines(_PROCESS / "mountinfo"):
        # A mount may show only the part of the tree below `root`, as in a container.
        fields = line.split(" ")
        root, mount, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1].split(",")
        group = own.get("") if kind == "cgroup2" else own.get(controller) if kind == "cgroup" else None
        if group and (kind == "cgroup2" or controller in options) and group.is_relative_to(root):
            inner = group.relative_to(root)
            yield from (mount / level for level in (inner, *inner.parents))


def _numbers(file: Path) -> list[int]:
    """Empty for a missing file, and for the "max" or −1 that means no limit."""
    words = " ".join(_lines(file)).split()
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def _lines(file: Path) -> list[str]:
    with suppress(OSError):
        return file.read_text(errors="surrogateescape").splitlines()
    return []
