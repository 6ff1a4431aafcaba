"""A grid's processes: which one this is, how many suit the machine, and starting them."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from base import say, usable_cores
from fast import choose
from ratt_captioning.settings import Config

_LAUNCHED = "RATT_WORKER"  # the variable that tells a worker of --jobs what it is
_RUN_MEMORY = 4e9  # bytes, with room to spare at the papers' sizes


def worker() -> tuple[int, int]:
    """This process's rank and the number of workers, under torchrun or srun, a Slurm job array, or both."""

    def number(*names: str, default: int) -> int:
        return next((int(os.environ[name]) for name in names if name in os.environ), default)

    rank = number("RANK", "SLURM_PROCID", default=0)
    workers = number("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", default=1)
    job = number("SLURM_ARRAY_TASK_ID", default=0) - number("SLURM_ARRAY_TASK_MIN", default=0)
    return job * workers + rank, number("SLURM_ARRAY_TASK_COUNT", default=1) * workers


def end_with_parent() -> None:
    """For a thread of a worker. Its input is a pipe that stays silent, and closes when the parent ends."""
    os.read(0, 1)
    with suppress(OSError):
        say("stopping, as the command that started this worker has ended; run it again to go on")
    os.kill(os.getpid(), signal.SIGTERM)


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


def suited_jobs(config: Config) -> int:
    """A run per core, as far as memory goes: runs on one thread each beat one run on all."""
    is_one_of_many = "RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    if is_one_of_many or not hasattr(os, "sysconf"):
        return 1
    memory = usable_memory()
    if choose(config.device).device.type == "cuda":
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        memory = min(memory, sum(card.total_memory for card in cards))
    return max(1, min(usable_cores() // threads_of_worker(usable_cores()), int(memory / _RUN_MEMORY)))


def threads_of_worker(jobs: int) -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # it may list a number for each level
    return (int(asked) if asked.isdecimal() else 0) or max(1, usable_cores() // jobs)


def launch(jobs: int, command: Sequence[str]) -> None:
    """Run a script with its arguments several times at once, and wait. Each is told its rank as under torchrun."""
    threads = str(threads_of_worker(jobs))
    common = os.environ | {"OMP_NUM_THREADS": threads, "WORLD_SIZE": str(jobs), _LAUNCHED: "1"}
    say(f"{jobs} workers, each with {threads} thread(s)")
    with ExitStack() as pipes:  # however this ends, it closes each worker's input and waits for it to stop
        workers = []
        for rank in map(str, range(jobs)):
            environment = common | {"RANK": rank, "LOCAL_RANK": rank}
            process = subprocess.Popen([sys.executable, *command], stdin=subprocess.PIPE, env=environment)
            workers.append(pipes.enter_context(process))
        for status in filter(None, [process.wait() for process in workers]):
            cause = "was killed, perhaps for lack of memory" if status < 0 else f"ended with status {status}"
            say(f"warning: a worker {cause}; what it left is done one run at a time")


def is_launched() -> bool:
    return _LAUNCHED in os.environ
