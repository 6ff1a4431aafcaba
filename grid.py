"""Many runs from one command. plan.py says which.

The parent, `run_plan`, checks the machine, starts the workers and writes the report. A worker, `_Grid.train`, takes the
longest run that no other holds. The parent is a worker too, and with one job it is the only one.
"""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

import apply
import checks
import download
import report
import train
from captioner import strategy_class, users_code
from compare import method_name
from config import SETTINGS, Config, method_of
from corpus import Corpus
from files import UserError, digest, explained, say, speaker, usable_cores, usable_memory
from hardware import choose
from plan import ENSEMBLE, Plan, folders_of, listing, repeated, settled
from runs import Held, RunFolder
from sweep import Ranking

_OURS = "ratt-jobs"  # torchrun's id for the workers of --jobs
_PARENT = "RATT_PARENT"  # the variable that gives them the process id of their parent
_RUN_MEMORY = 4e9  # bytes, with room to spare at the papers' sizes


# A worker.


def worker() -> tuple[int, int]:
    """This process's rank and the number of workers, under torchrun or srun, a Slurm job array, or both."""

    def number(*names: str, default: int) -> int:
        return next((int(os.environ[name]) for name in names if name in os.environ), default)

    rank = number("RANK", "SLURM_PROCID", default=0)
    workers = number("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", default=1)
    job = number("SLURM_ARRAY_TASK_ID", default=0) - number("SLURM_ARRAY_TASK_MIN", default=0)
    return job * workers + rank, number("SLURM_ARRAY_TASK_COUNT", default=1) * workers


def _end_with_parent() -> None:
    """A killed parent cannot stop its workers, and would write no report for them. Every finished epoch is saved."""
    while os.getppid() == int(os.environ[_PARENT]):
        time.sleep(0.5)
    with suppress(OSError):
        say("stopping, as the command that started this worker has ended; run it again to go on")
    os._exit(1)


class Estimate:
    """The time that some runs will take, from the first epoch's pace, which is about fine-tuning's under any method."""

    def __init__(self, configs: Sequence[Config], corpus: Corpus) -> None:
        sizes = [sum(map(len, task.train.captions)) for task in corpus.tasks]
        self.work = []  # each run's, in captions
        for config in configs:
            captions = sum(size * train.epochs_of(config, place) for place, size in enumerate(sizes))
            self.work.append(method_of(config.strategy).cost * captions)
        self.began = time.monotonic()
        self.done = 0

    def on_epoch(self, captions: int, seconds: float) -> None:
        self.done += captions
        if self.done == captions:
            self.began = time.monotonic() - seconds
            self.tell()

    def on_run_end(self) -> None:
        self.work.pop(0)

    def tell(self) -> None:
        _, workers = worker()
        work = max(sum(self.work) / workers, *self.work)
        seconds = work * (time.monotonic() - self.began) / self.done
        say(f"estimate: about {timedelta(seconds=round(seconds))} for the {len(self.work)} run(s) left")


class _Grid:
    def __init__(self, plan: Plan, root: Path) -> None:
        self.plan, self.root = plan, root
        self.folders = folders_of(plan.every_run(), root)
        self.runs = settled(self.folders)
        for path, config in self.runs.items():
            RunFolder(path).check(config, code=users_code(config))
        self.loaded: Corpus | None = None
        self.unreadable: dict[str, Exception] = {}  # why some runs' data could not be loaded

    def todo(self) -> dict[Path, Config]:
        return {path: config for path, config in self.runs.items() if not RunFolder(path).finished}

    def corpus(self, config: Config) -> Corpus:
        key = Corpus.key_of(config)
        if error := self.unreadable.get(digest(key)):
            raise error
        if not self.loaded or self.loaded.key != key:
            self.loaded = None  # free it first
            try:
                download.ensure(config)
                self.loaded = Corpus(config, choose(config.device, config.precision).device)
            except (UserError, OSError) as error:
                self.unreadable[digest(key)] = error
                raise
        return self.loaded

    def train(self) -> dict[Path, Exception]:
        """Train all that can be; return what stopped the others."""
        rank, _ = worker()
        queue = sorted(self.todo(), key=lambda path: -method_of(self.runs[path].strategy).cost)
        if rank < len(queue):  # so that no two workers begin on the same run
            queue.insert(0, queue.pop(rank))
        stopped = {}
        for path in queue:
            if not RunFolder(path).finished and (error := self._train_one(path, estimates=rank == 0)):
                stopped[path] = error
        return stopped

    def _train_one(self, path: Path, estimates: bool) -> Exception | None:
        config = self.runs[path]
        token = speaker.set(f"[{list(self.runs).index(path) + 1} {method_name(config)}] ")
        try:
            corpus = self.corpus(config)
            if estimates:
                train.run(config, path, corpus, Estimate(list(self.todo().values()), corpus).on_epoch)
            else:
                train.run(config, path, corpus)
        except Exception as error:
            if not isinstance(error, UserError | OSError | MemoryError | torch.OutOfMemoryError):
                traceback.print_exc()
                error = UserError(repr(error))
            say("another worker has it" if isinstance(error, Held) else f"failed: {explained(error)}")
            return error.with_traceback(None)  # which would hold the run's tensors
        finally:
            speaker.reset(token)
        return None


# The parent.


@dataclass
class Options:
    """How a plan is run and reported."""

    kind: str = "scores"
    root: Path = Path("runs")
    jobs: int = 1  # 0 for as many as suit
    command: Sequence[str] = ()  # the script and arguments that make this call; without them there are no workers
    fresh: bool = False
    stored: Path | None = None  # scores to compare with
    flags: Collection[str] = tuple(SETTINGS)  # the user's, which may explain why a run has no stored score
    report: Mapping[str, Any] = field(default_factory=dict)  # further arguments of `report.write`


def run_plan(plan: Plan, options: Options) -> None:
    """Train the runs, then the further seeds of each sweep's winner, and report on them."""
    is_launched = os.environ.get("TORCHELASTIC_RUN_ID") == _OURS
    expected = checks.read_stored(options.stored) if options.stored else None
    if options.fresh and not is_launched:
        _set_aside(plan, options.root)
    grid = _Grid(plan, options.root)
    rankings = []
    if plan.sweeps:
        if grid.todo() and not _train(grid, options, is_launched):
            return
        rankings = [Ranking(sweep, [grid.folders[c] for c in sweep.candidates]) for sweep in plan.sweeps]
        winners = [config for ranking in rankings for config in repeated(ranking.winner, ranking.sweep.seeds)]
        grid = _Grid(Plan(plan.configs + winners, plan.ensembles), options.root)
    if not _train(grid, options, is_launched):
        return
    for ranking in rankings:
        ranking.tell()
    _report(grid, options, rankings)
    if expected is not None:
        sketches = {path: checks.caption_sketch(grid.corpus(config)) for path, config in grid.runs.items()}
        checks.compare_with_stored(sketches, expected, options.flags)


def _set_aside(plan: Plan, root: Path) -> None:
    _, workers = worker()
    if workers > 1:
        raise UserError("--fresh would set aside what other workers have begun; give it to one process, with --jobs")
    later_seeds = [seed for sweep in plan.sweeps for c in sweep.candidates for seed in repeated(c, sweep.seeds)]
    folders = folders_of(plan.every_run() + later_seeds, root)
    for config in folders:
        strategy_class(config.strategy)  # refuses a misspelt one while the runs are still in place
    for config, path in folders.items():
        RunFolder(path).set_aside(config)
    for config in plan.ensembles:
        RunFolder(_ensembles_folder(folders[config])).set_aside(config)


def _train(grid: _Grid, options: Options, is_launched: bool) -> bool:
    """Whether this process is to go on, with all runs finished. A worker of `_launch` never is."""
    if is_launched:
        threading.Thread(target=_end_with_parent, daemon=True).start()
        grid.train()
        return False
    jobs = _get_ready(grid, options.jobs)
    if jobs > 1 and options.command:
        _launch(jobs, options.command)
    elif jobs > 1:
        say("one run at a time: workers would lack what this script has defined, unless its flags come from the shell")
    stopped = grid.train()  # after workers, this tries once more what failed among them
    return _is_complete(stopped, grid.todo(), must_compare=options.stored is not None)


def _get_ready(grid: _Grid, jobs: int) -> int:
    """List the runs, check the machine and the finished runs, and fetch the data. Return the number of workers."""
    rank, _ = worker()
    if rank == 0:
        say("\n".join(listing(list(grid.runs))))
    todo = grid.todo()
    if todo:
        first = next(iter(todo.values()))
        jobs = jobs or _suited_jobs(first)
        checks.preflight(list(todo.values()), grid.root, min(jobs, len(todo)))
        try:
            checks.load_encoder(first, choose(first.device).device)
            grid.corpus(first)  # downloads and features come first, with all cores
        except (UserError, OSError):
            if all(Corpus.key_of(config) == Corpus.key_of(first) for config in todo.values()):
                raise  # otherwise the runs on other data go on, and this one is named at the end
    for path, config in grid.runs.items():
        if path not in todo:
            train.run(config, path, grid.corpus(config))  # only checks that the data is still the same
    return min(jobs, len(todo))


def _suited_jobs(config: Config) -> int:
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


def _launch(jobs: int, command: Sequence[str]) -> None:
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


def _is_complete(stopped: Mapping[Path, Exception], todo: Mapping[Path, Config], must_compare: bool) -> bool:
    if failed := [f"{path} ({explained(error)})" for path, error in stopped.items() if not isinstance(error, Held)]:
        raise UserError(f"{len(failed)} run(s) failed, so there is no report: {'; '.join(failed)}")
    if not todo:
        return True
    held = stopped[next(iter(todo))]
    _, workers = worker()
    if must_compare and workers == 1:
        raise UserError(f"nothing was compared with the stored scores, since {len(todo)} run(s) are locked: {held}")
    say(f"other workers still have {len(todo)} run(s), and the one that ends last writes the report: {held}")
    return False


def _report(grid: _Grid, options: Options, rankings: Sequence[Ranking]) -> None:
    kind = options.kind
    folders = list(grid.runs)
    first = grid.runs[folders[0]]
    code = digest([path.name for path in folders])[:6]
    out = grid.root / "reports" / f"{kind}-{first.dataset}-{first.preset}-{code}"
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out.with_name(out.name + ".lock")):
        ensembles = [_ensemble(grid, config) for config in grid.plan.ensembles]
        print(report.write(folders + ensembles, out, kind, rankings=rankings, **options.report), flush=True)
        on_coco = first.split == "karpathy" and first.dataset in ("coco", "toy")
        if ensembles and on_coco and not (out / "test_server.zip").exists():
            try:
                apply.submit(ensembles[-1], out / "test_server.zip", device=first.device)
            except (UserError, FileNotFoundError) as error:
                say(f"no zip for the test server ({error}); `ratt.py submit {ensembles[-1]}` makes one later")


def _ensembles_folder(first_member: Path) -> Path:
    return first_member.with_name(f"{first_member.name}-ensemble")


def _ensemble(grid: _Grid, first: Config) -> Path:
    members = [grid.folders[member] for member in repeated(first, ENSEMBLE)]
    config = grid.runs[members[0]]
    out = _ensembles_folder(members[0])
    apply.ensemble(members, out, config, grid.corpus(config))
    return out


# For scripts written against earlier releases.


def run_all(
    configs: Sequence[Config],
    ensembles: Sequence[Config],
    kind: str,
    root: Path,
    jobs: int = 1,
    command: Sequence[str] = (),
    stored: Path | None = None,
) -> None:
    run_plan(Plan(list(configs), list(ensembles)), Options(kind, root, jobs, command, stored=stored))
