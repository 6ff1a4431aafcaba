"""A grid's processes: which one this is, how many suit the machine, and starting them."""

import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import torch

from config import Config
from ratt_captioning.errors import say
from ratt_captioning.hardware import choose
from ratt_captioning.quotas import usable_cores, usable_memory

_OURS = "ratt-jobs"  # torchrun's id for the workers of --jobs
_PARENT = "RATT_PARENT"  # the variable that gives them the process id of their parent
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
    """A killed parent cannot stop its workers, and would write no report for them. Every finished epoch is saved."""
    while os.getppid() == int(os.environ[_PARENT]):
        time.sleep(0.5)
    with suppress(OSError):
        say("stopping, as the command that started this worker has ended; run it again to go on")
    os._exit(1)


def suited_jobs(config: Config) -> int:
    """A run per core, as far as memory goes: runs on one thread each beat one run on all."""
    is_one_of_many = "RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    if is_one_of_many or not hasattr(os, "sysconf"):
        return 1
    memory = usable_memory()
    if choose(config.device).device.type == "cuda":
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        memory = min(memory, sum(card.total_memory for card in cards))
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # it may list a number for each level
    by_cores = usable_cores() // max(1, int(outermost) if outermost.isdecimal() else 1)
    return max(1, min(by_cores, int(memory / _RUN_MEMORY)))


def launch(jobs: int, command: Sequence[str]) -> None:
    """Run a command's workers under torchrun. It runs in this process, so that Ctrl-C reaches them through it."""
    try:
        from torch.distributed.elastic.multiprocessing import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.run import main as torchrun
    except ImportError as error:
        say(f"warning: this torch has no torchrun ({error}); going on with one run at a time")
        return
    environment = dict(os.environ)
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // jobs))
    os.environ |= {"OMP_NUM_THREADS": threads, _PARENT: str(os.getpid())}
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", f"--rdzv-id={_OURS}"]
    say(f"{jobs} workers, each with {threads} thread(s)")
    logging.disable(logging.ERROR)
    try:
        torchrun([*local, f"--nproc-per-node={jobs}", "--no-python", "--", sys.executable, *command])
    except SignalException as error:
        raise KeyboardInterrupt from error
    except ChildFailedError as error:
        _, failure = error.get_first_failure()
        was_killed = failure.exitcode == -signal.SIGKILL
        cause = "was killed, perhaps for lack of memory" if was_killed else f"ended with status {failure.exitcode}"
        say(f"warning: a worker {cause}; going on with one run at a time")
    except Exception as error:  # it needs a local port, and a folder for its logs
        say(f"warning: torchrun could not start ({error!r}); going on with one run at a time")
    finally:
        logging.disable(logging.NOTSET)
        os.environ.clear()
        os.environ.update(environment)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def is_launched() -> bool:
    """Whether this process is a worker that `launch` started."""
    return os.environ.get("TORCHELASTIC_RUN_ID") == _OURS
