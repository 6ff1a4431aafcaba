"""The cores and the memory that this process may use."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """Those that this process may use: its affinity, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup v2, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return cores


def usable_memory(system: Path = Path("/")) -> int:
    """The bytes that this process may use: the machine's, within the limits of its container and its Slurm job."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _memory_limit_files(system):
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(file.read_text()))
    for name, count in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", usable_cores())):
        if (megabytes := os.environ.get(name, "")).isdecimal() and int(megabytes):  # 0 means all
            limits.append(int(megabytes) * count * 2**20)
    return min(limits)


def _memory_limit_files(system: Path) -> list[Path]:
    """Those of this process's control group and of the groups above it, in both versions of the interface."""
    listing = system / "proc/self/cgroup"
    files = []
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        places = [Path(group.lstrip("/")), *Path(group.lstrip("/")).parents]
        if not controllers:
            files += [system / "sys/fs/cgroup" / place / "memory.max" for place in places]
        elif "memory" in controllers.split(","):
            files += [system / "sys/fs/cgroup/memory" / place / "memory.limit_in_bytes" for place in places]
    return files
