"""The device and the precision, and the one thing that only a GPU needs: replaying captured steps."""

import os
import platform
import re
import shutil
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ratt_captioning.errors import UserError, say
from ratt_captioning.quotas import usable_cores
from ratt_captioning.resolving import tidied

_OTHER_BUILD = "install the build that https://pytorch.org/get-started/locally/ gives for it, or give --device cpu"
_THREAD_SETTINGS = {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}
_TINY = 200_000  # weights; the toy model has 90,000 and `small` about a million


class Hardware(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    def put(self, array: np.ndarray) -> Tensor:
        """Copy to the device without waiting for it."""
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.pin_memory().to(self.device, non_blocking=True)

    def describe(self) -> dict[str, Any]:
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        else:
            name = f"{processor()}, {torch.get_num_threads()} thread(s)"
        return {
            "device": name,
            "precision": "bf16" if self.dtype == torch.bfloat16 else "fp32",
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        }


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())


def has_bf16(device: torch.device) -> bool:
    """Whether there are instructions for it. Emulated, bf16 is far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def unused_gpu() -> str:
    """Why torch cannot use an NVIDIA GPU that this machine has; empty if that is not so."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return ""
    built_for = f"CUDA {torch.version.cuda}, which may need a newer driver" if torch.version.cuda else "the CPU alone"
    return f"torch cannot use this machine's GPU, as it is built for {built_for}; {_OTHER_BUILD}"


@cache
def _settle(device: str) -> None:
    """Once in a process."""
    if not _THREAD_SETTINGS & os.environ.keys() and usable_cores() < (os.cpu_count() or 1):
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))  # torch does not see a container's quota
    if device == "auto" and (why := unused_gpu()):
        say(f"warning: {why}")


@contextmanager
def threads_for(weights: int) -> Iterator[None]:
    """A tiny model trains on one thread: more gain nothing, and on a busy machine they wait for one another."""
    threads = torch.get_num_threads()
    if weights >= _TINY or _THREAD_SETTINGS & os.environ.keys():
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def choose(device: str = "auto", precision: str = "auto") -> Hardware:
    tidied({"device": device, "precision": precision})  # refuses a misspelt one
    # Closed masks make denormal numbers, which a CPU handles slowly. Worker threads take this setting
    # from the thread that starts them, so it comes before any other work.
    torch.set_flush_denormal(True)
    _settle(device)
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError(f"--device cuda: {unused_gpu() or 'torch sees no GPU here; use --device cpu'}")
    place = torch.device("cpu")
    if device != "cpu" and torch.cuda.is_available():
        worker = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
        place = torch.device("cuda", worker % torch.cuda.device_count())
        built = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
        if built and torch.cuda.get_device_capability(place) < divmod(min(built), 10):
            name = torch.cuda.get_device_name(place)
            raise UserError(f"this torch has no code for a GPU as old as the {name}; {_OTHER_BUILD}")
        torch.cuda.set_device(place)
    if precision == "bf16" and not has_bf16(place):
        raise UserError(f"this {place.type} has no instructions for the precision bf16; use fp32 or auto")
    return Hardware(place, torch.bfloat16 if precision != "fp32" and has_bf16(place) else torch.float32)


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CaptureFailed(UserError):
    """torch's allocator and generator may still be recording then, so the process must start no further run."""


class Replayed:
    """Calls `work(shape, data)`; on a GPU, through one CUDA graph per shape.

    A step is hundreds of kernels of a few microseconds, so launching them one by one from Python takes
    far longer than running them. `work` may depend only on `shape` and on tensors that stay in place.
    """

    def __init__(self, work: Callable[[Any, Tensor], Tensor]) -> None:
        self.work = work
        self.pool: Any = None
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, shape: Hashable, data: Tensor) -> Tensor:
        if not data.is_cuda or os.environ.get("RATT_NO_GRAPHS"):
            return self.work(shape, data)
        if shape not in self.graphs:
            main, side = torch.cuda.current_stream(), side_stream(data.device)
            side.wait_stream(main)
            with torch.cuda.stream(side):
                if self.pool is None:  # the first call makes Adam's state and the libraries' workspaces
                    torch.cuda.empty_cache()  # what earlier tasks' graphs held
                    self.pool = torch.cuda.graph_pool_handle()
                    result = self.work(shape, data)
                    main.wait_stream(side)
                    return result
                self.graphs[shape] = self._captured(shape, data.clone())
            main.wait_stream(side)
        graph, held, result = self.graphs[shape]
        held.copy_(data)
        graph.replay()
        return result.clone()

    def _captured(self, shape: Hashable, held: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self.pool)
        try:
            try:
                result = self.work(shape, held)
            finally:
                graph.capture_end()
        except Exception as error:
            raise CaptureFailed(
                f"a step could not be recorded as a CUDA graph ({error.__context__ or error}); "
                "set RATT_NO_GRAPHS=1, or `graphs = False` in your own strategy"
            ) from error
        return graph, held, result
