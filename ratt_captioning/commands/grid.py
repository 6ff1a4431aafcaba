"""Many runs from one command. plan.py says which.

The parent, `run_plan`, checks the machine, starts the workers and writes the report. A worker, `_Grid.train`, takes the
longest run that no other holds. The parent is a worker too, and with one job it is the only one.
"""

import threading
import traceback
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from base import UserError, digest, say, speaker
from config import SETTINGS, method_of
from fast import CaptureFailed, choose
from ratt_captioning.commands import preflight, stored_scores
from ratt_captioning.commands.plan import ENSEMBLE, Plan, Ranking, folders_of, listing, repeated, settled, what_run
from ratt_captioning.commands.run import code_for, ensemble, train_run
from ratt_captioning.commands.workers import end_with_parent, is_launched, launch, suited_jobs, worker
from ratt_captioning.datasets.download import fetch
from ratt_captioning.errors import explained
from ratt_captioning.files import Held, locked
from ratt_captioning.reports import report
from ratt_captioning.reports.records import open_runs
from ratt_captioning.scoring import meteor_obstacle
from ratt_captioning.settings import Config
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.training.corpus import Corpus
from strategies import strategy_class

# A worker.


class _Grid:
    def __init__(self, plan: Plan, root: Path) -> None:
        self.plan, self.root = plan, root
        self.folders = folders_of(plan.every_run(), root)
        self.runs = settled(self.folders)
        for path, config in self.runs.items():
            RunFolder(path).check(config, code=code_for(config))
        rare_words = [config for config in self.runs.values() if config.min_count > 1 and config.dataset != "toy"]
        if len({config.unk for config in rare_words}) > 1:
            raise UserError("some runs may write <unk> and others may not, so none compare; give --unk or --no-unk")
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
                fetch(config)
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
        stopped: dict[Path, Exception] = {}
        for path in (path for path in queue if not RunFolder(path).finished):
            if any(isinstance(error, CaptureFailed) for error in stopped.values()):
                stopped[path] = UserError("not begun, as a CUDA graph failed in this process")
            elif error := self._train_one(path):
                stopped[path] = error
        return stopped

    def _train_one(self, path: Path) -> Exception | None:
        config = self.runs[path]
        token = speaker.set(f"[{list(self.runs).index(path) + 1} {what_run(config, list(self.runs.values()))}] ")
        try:
            train_run(config, path, self.corpus(config))
        except Exception as error:
            if not isinstance(error, UserError | OSError | MemoryError | torch.OutOfMemoryError):
                traceback.print_exc()
                error = UserError(repr(error))
            if not isinstance(error, Held):  # by another worker, which the grid waits for
                say(f"failed: {explained(error)}")
            return error.with_traceback(None)  # which would hold the run's tensors
        finally:
            speaker.reset(token)
        return None


# The parent.


@dataclass
class Options:
    kind: str = "scores"
    root: Path = Path("runs")
    jobs: int = 1  # 0 for as many as suit
    command: Sequence[str] = ()  # the script and arguments that make this call; without them there are no workers
    records: Sequence[Path] = ()  # to report beside the runs
    stored: Path | None = None  # scores to compare with
    flags: Collection[str] = tuple(SETTINGS)  # the user's, which may explain why a run has no stored score
    report: Mapping[str, Any] = field(default_factory=dict)  # further arguments of `report.write`


def run_plan(plan: Plan, options: Options) -> None:
    """Train the runs, then the further seeds of each sweep's winner, and report on them."""
    expected = stored_scores.read_stored(options.stored) if options.stored and not is_launched() else None
    grid = _Grid(plan, options.root)
    rankings = []
    if plan.sweeps:
        if grid.todo() and not _train(grid, options):
            return
        rankings = [Ranking(sweep, [grid.folders[c] for c in sweep.candidates]) for sweep in plan.sweeps]
        winners = [config for ranking in rankings for config in repeated(ranking.winner, ranking.sweep.seeds)]
        grid = _Grid(Plan(plan.configs + winners, plan.ensembles), options.root)
    if not _train(grid, options):
        return
    for ranking in rankings:
        ranking.tell()
    _report(grid, options, rankings)
    if expected is not None:
        stored_scores.compare_with_stored(list(grid.runs), expected, options.flags)


def described(plan: Plan, options: Options) -> str:
    """What a grid will do and what that costs, which --dry-run prints and a grid says first."""
    runs = settled(folders_of(plan.every_run(), options.root))
    lines = listing(runs, options.kind)
    todo = [config for path, config in runs.items() if not RunFolder(path).finished]
    if further := [sweep.candidates[0] for sweep in plan.sweeps for _ in range(sweep.seeds - 1)]:
        lines.append(f"and {len(further)} run(s) for the further seeds of the sweeps' winners")
    if todo:
        lines += preflight.costs(todo + further, options.root, min(options.jobs or suited_jobs(todo[0]), len(todo)))
    if options.kind in ("paper", "scn") and any(config.data for config in runs.values()) and (why := meteor_obstacle()):
        lines.append(f"METEOR, one of the paper's scores, will be missing. It can be added later, too. {why}")
    return "\n".join(lines)


def set_aside(plan: Plan, root: Path) -> None:
    """For --fresh: every run that the plan may come to, and its ensembles."""
    if is_launched():
        return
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


def _train(grid: _Grid, options: Options) -> bool:
    """Train the grid's runs, and return whether this process should write the report.

    It should not if it is a worker that --jobs started, or if other processes still hold some of the runs.
    """
    if is_launched():
        threading.Thread(target=end_with_parent, daemon=True).start()
        grid.train()
        return False
    jobs = _get_ready(grid, options)
    if jobs > 1 and options.command:
        launch(jobs, options.command)
    elif jobs > 1:
        say("one run at a time: workers would lack what this script has defined, unless its flags come from the shell")
    stopped = grid.train()  # after workers, this tries once more what failed among them
    return _is_complete(stopped, grid.todo(), must_compare=options.stored is not None)


def _get_ready(grid: _Grid, options: Options) -> int:
    """Say what is to come, check the machine and finished runs, and fetch the data. Return how many workers fit."""
    records = open_runs(options.records)
    todo = grid.todo()
    first = next(iter(todo.values() or grid.runs.values()))
    jobs = min(options.jobs or suited_jobs(first), len(todo))
    if todo:
        preflight.check_machine(list(todo.values()), grid.root, jobs)
    if worker()[0] == 0:
        say(described(grid.plan, options))
    try:
        if todo and first.dataset != "table":  # whose photos are looked for before its encoder is downloaded
            preflight.load_encoder(first, choose(first.device).device)
        fetch(first)
        preflight.check_data(first, records)
        grid.corpus(first)  # features come first, with all cores
    except (UserError, OSError):
        if records or all(Corpus.key_of(config) == Corpus.key_of(first) for config in grid.runs.values()):
            raise  # otherwise the runs on other data go on, and this one is named at the end
    for path, config in grid.runs.items():
        if path not in todo:
            train_run(config, path, grid.corpus(config))  # only checks that the data is still the same
    return jobs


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
    code = digest([path.name for path in (*folders, *options.records)])[:6]
    out = grid.root / "reports" / f"{kind}-{first.dataset}-{first.preset}-{code}"
    out.mkdir(parents=True, exist_ok=True)
    with locked(out):
        for members in ([grid.folders[one] for one in repeated(start, ENSEMBLE)] for start in grid.plan.ensembles):
            config = grid.runs[members[0]]
            folders.append(_ensembles_folder(members[0]))
            ensemble(members, folders[-1], config, grid.corpus(config))
        written = report.write(options.records, out, kind, rankings=rankings, trained=folders, **options.report)
        print(written.headlines, flush=True)


def _ensembles_folder(first_member: Path) -> Path:
    return first_member.with_name(f"{first_member.name}-ensemble")
