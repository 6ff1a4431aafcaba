"""Many runs from one command. Each worker takes the longest run that no other holds; the last writes one report."""

import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
from filelock import FileLock

import apply
import checks
import download
import report
import train
from captioner import strategy_class
from compare import method_name
from config import Config, _method
from corpus import Corpus
from files import UserError, _cores, _explained, _speaker, digest, say
from hardware import choose
from runs import RunFolder, _Held

ENSEMBLE = 5
_OURS = "ratt-jobs"  # torchrun's id for the workers of --jobs
_RUN_MEMORY = 4e9  # bytes, with room to spare at the papers' sizes


def worker() -> tuple[int, int]:
    """This process's rank and the number of workers, under torchrun or srun, a Slurm job array, or both."""

    def number(*names: str, default: int) -> int:
        return next((int(os.environ[name]) for name in names if name in os.environ), default)

    rank, workers = number("RANK", "SLURM_PROCID", default=0), number("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", default=1)
    job = number("SLURM_ARRAY_TASK_ID", default=0) - number("SLURM_ARRAY_TASK_MIN", default=0)
    return job * workers + rank, number("SLURM_ARRAY_TASK_COUNT", default=1) * workers


def repeated(config: Config, times: int) -> list[Config]:
    return [replace(config, seed=config.seed + i) for i in range(times)]


class Estimate:
    """The time that some runs will take, from the first epoch's pace, which is about fine-tuning's under any method."""

    def __init__(self, configs: Sequence[Config], corpus: Corpus) -> None:
        sizes = [sum(map(len, task.train.captions)) for task in corpus.tasks]
        self.work = [
            _method(c.strategy).cost * sum(n * train.epochs_of(c, place) for place, n in enumerate(sizes))
            for c in configs
        ]
        self.began, self.done = time.monotonic(), 0

    def on_epoch(self, captions: int, seconds: float) -> None:
        self.done += captions
        if self.done == captions:
            self.began = time.monotonic() - seconds
            self.tell()

    def on_run_end(self) -> None:
        self.work.pop(0)

    def tell(self) -> None:
        work = max(sum(self.work) / worker()[1], *self.work)
        seconds = work * (time.monotonic() - self.began) / self.done
        say(f"estimate: about {timedelta(seconds=round(seconds))} for the {len(self.work)} run(s) left")


class _Grid:
    def __init__(self, configs: Sequence[Config], root: Path) -> None:
        self.runs = {path: RunFolder(path).settings_for(c) for path, c in {root / c.name(): c for c in configs}.items()}
        for path, config in self.runs.items():
            strategy_class(config.strategy)
            RunFolder(path).check(config)
        self.loaded: Corpus | None = None

    def todo(self) -> dict[Path, Config]:
        return {path: config for path, config in self.runs.items() if not RunFolder(path).finished}

    def corpus(self, config: Config) -> Corpus:
        if not self.loaded or self.loaded.key != Corpus.key_of(config):
            self.loaded = None
            download.ensure(config)
            self.loaded = Corpus(config, choose(config.device, config.precision).device)
        return self.loaded

    def train(self) -> dict[Path, Exception]:
        """Train all that can be; return what stopped the others."""
        queue = sorted(self.todo(), key=lambda path: -_method(self.runs[path].strategy).cost)
        rank, stopped = worker()[0], dict[Path, Exception]()
        for path in queue[rank : rank + 1] + queue[:rank] + queue[rank + 1 :]:  # so that none begin on the same
            if path not in (todo := self.todo()):
                continue
            config, corpus = todo[path], self.corpus(todo[path])
            on_epoch = (lambda *_: None) if rank else Estimate(list(todo.values()), corpus).on_epoch
            token = _speaker.set(f"[{list(self.runs).index(path) + 1} {method_name(config)}] ")
            try:
                train.run(config, path, corpus, on_epoch)
            except Exception as error:
                if not isinstance(error, UserError | OSError | MemoryError | torch.OutOfMemoryError):
                    traceback.print_exc()
                    error = UserError(repr(error))
                stopped[path] = error.with_traceback(None)  # which would hold the run's tensors
                say("another worker has it" if isinstance(error, _Held) else f"failed: {_explained(error)}")
            finally:
                _speaker.reset(token)
        return stopped


def _suited_jobs(config: Config) -> int:
    """A run per core, as far as memory goes: runs on one thread each beat one run on all."""
    if "RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 or not hasattr(os, "sysconf"):
        return 1
    memory = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if choose(config.device).device.type == "cuda":
        memory.append(sum(torch.cuda.get_device_properties(i).total_memory for i in range(torch.cuda.device_count())))
    return max(1, min(_cores() // int(os.environ.get("OMP_NUM_THREADS") or 1), int(min(memory) / _RUN_MEMORY)))


def _launch(jobs: int, command: Sequence[str]) -> None:
    """Run a command's workers under torchrun. It runs in this process, so that Ctrl-C reaches them through it."""
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    environment, threads = dict(os.environ), os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = threads or str(max(1, _cores() // jobs))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", f"--rdzv-id={_OURS}"]
    say(f"{jobs} workers, each with {os.environ['OMP_NUM_THREADS']} thread(s)")
    logging.disable(logging.ERROR)
    try:
        torchrun([*local, f"--nproc-per-node={jobs}", "--no-python", "--", sys.executable, *command])
    except SignalException as error:
        raise KeyboardInterrupt from error
    except ChildFailedError:
        say("warning: a worker died, perhaps for lack of memory; going on with one run at a time")
    finally:
        logging.disable(logging.NOTSET)
        os.environ.clear()
        os.environ.update(environment)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run_all(
    configs: Sequence[Config],
    ensembles: Sequence[Config],
    kind: str,
    root: Path,
    jobs: int = 1,
    command: Sequence[str] = (),
    stored: Path | None = None,
) -> None:
    """`command` is the script and arguments that make this call, for the workers of `jobs`."""
    grid = _Grid([*configs, *(member for config in ensembles for member in repeated(config, ENSEMBLE))], root)
    if os.environ.get("TORCHELASTIC_RUN_ID") == _OURS:
        grid.train()
        return
    todo, expected = grid.todo(), checks._read_stored(stored) if stored else []
    if not worker()[0]:
        for number, path in enumerate(grid.runs, 1):
            say(f"[{number}] {path}{'' if path in todo else '  (finished)'}")
    if todo:
        first = next(iter(todo.values()))
        jobs = min(jobs or _suited_jobs(first), len(todo))
        checks._preflight(list(todo.values()), root, jobs)
        grid.corpus(first)  # downloads and features come first, with all cores
    for path, config in grid.runs.items():
        if path not in todo:
            train.run(config, path, grid.corpus(config))  # only checks that the data is still the same
    if todo and jobs > 1:
        _launch(jobs, command)
    if _complete(grid.train(), grid.todo()):  # after workers, this tries once more what failed among them
        _report(grid, ensembles, kind, root)
        if stored:
            checks._compare_with_stored(list(grid.runs), expected)


def _complete(stopped: Mapping[Path, Exception], todo: Mapping[Path, Config]) -> bool:
    if failed := [f"{path} ({_explained(e)})" for path, e in stopped.items() if not isinstance(e, _Held)]:
        raise UserError(f"{len(failed)} run(s) failed, so there is no report: {'; '.join(failed)}")
    if todo:
        held = stopped[next(iter(todo))]
        say(f"other workers still have {len(todo)} run(s), and the one that ends last writes the report: {held}")
    return not todo


def _report(grid: _Grid, ensembles: Sequence[Config], kind: str, root: Path) -> None:
    folders, first = list(grid.runs), next(iter(grid.runs.values()))
    out = root / "reports" / f"{kind}-{first.dataset}-{first.preset}-{digest([path.name for path in folders])[:6]}"
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out.with_name(out.name + ".lock")):
        for config in ensembles:
            folders.append(root / f"{config.name()}-ensemble")
            paths = [root / member.name() for member in repeated(config, ENSEMBLE)]
            apply.ensemble(paths, folders[-1], grid.runs[paths[0]], grid.corpus(grid.runs[paths[0]]))
        print(report.write(folders, out, kind), flush=True)
        on_coco = first.split == "karpathy" and first.dataset in ("coco", "toy")
        if ensembles and on_coco and not (out / "test_server.zip").exists():
            try:
                apply.submit(folders[-1], out / "test_server.zip", device=first.device)
            except (UserError, FileNotFoundError) as error:
                say(f"no zip for the test server ({error}); `ratt.py submit {folders[-1]}` makes one later")
