"""Many runs from one command: each done once, shared out among workers by rank, then one report."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from filelock import FileLock

import apply
import download
import report
import train
from captioner import strategy_class
from config import Config
from corpus import Corpus
from files import UserError, digest, say
from hardware import choose
from runs import RunFolder

ENSEMBLE = 5


def worker() -> tuple[int, int]:
    """This process's rank and the number of workers, under torchrun, a Slurm job array, or both."""
    rank, workers = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        job, first, last, count = (
            int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "MIN", "MAX", "COUNT")
        )
        if last - first + 1 != count:
            raise UserError("the job array has gaps; number it in one range, such as --array=0-3")
        rank, workers = (job - first) * workers + rank, count * workers
    return rank, workers


def repeated(config: Config, times: int) -> list[Config]:
    return [replace(config, seed=config.seed + i) for i in range(times)]


class Estimate:
    """The time that this worker has left, from its pace so far in captions trained on."""

    def __init__(self, configs: Sequence[Config], corpus: Corpus) -> None:
        sizes = [sum(map(len, task.train.captions)) for task in corpus.tasks]
        self.work = [sum(n * train.epochs_of(c, place) for place, n in enumerate(sizes)) for c in configs]
        self.began, self.done = time.monotonic(), 0

    def on_epoch(self, captions: int, seconds: float) -> None:
        if not self.done:
            self.began, self.done = time.monotonic() - seconds, captions
            self.tell()
        else:
            self.done += captions

    def on_run_end(self) -> None:
        self.work.pop(0)
        if self.work and self.done:
            self.tell()

    def tell(self) -> None:
        seconds = sum(self.work) * (time.monotonic() - self.began) / self.done
        say(f"estimate: about {timedelta(seconds=round(seconds))} for the {len(self.work)} run(s) left")


def run_all(configs: Sequence[Config], ensembles: Sequence[Config], kind: str, root: Path) -> None:
    """Train this worker's share. Whoever then finds every run finished writes the report."""
    members = [member for config in ensembles for member in repeated(config, ENSEMBLE)]
    runs = {root / config.name(): config for config in [*configs, *members]}
    rank, workers = worker()
    mine = list(runs)[rank::workers]
    say(f"{len(runs)} runs" + (f", {len(mine)} of them for worker {rank} of {workers}:" if workers > 1 else ":"))
    for path, config in runs.items():
        strategy_class(config.strategy)
        RunFolder(path).check(config)
        if path in mine:
            say(f"  {path}{'  (finished)' if RunFolder(path).finished else ''}")

    loaded: list[Corpus] = []

    def corpus_for(config: Config) -> Corpus:
        if not loaded or loaded[0].key != Corpus.key_of(config):
            loaded.clear()
            device = choose(config.device, config.precision).device
            download.ensure(config)
            loaded.append(Corpus(config, device))
        return loaded[0]

    todo = [path for path in mine if not RunFolder(path).finished]
    for path in (path for path in mine if path not in todo):
        train.run(runs[path], path, corpus_for(runs[path]))  # only checks that the data is still the same
    if todo:
        estimate = Estimate([runs[path] for path in todo], corpus_for(runs[todo[0]]))
        for number, path in enumerate(todo, 1):
            say(f"run {number} of {len(todo)}: {path}")
            train.run(runs[path], path, corpus_for(runs[path]), estimate.on_epoch)
            estimate.on_run_end()

    if waiting := sum(not RunFolder(path).finished for path in runs):
        say(f"other workers still have {waiting} run(s); the one that ends last writes the report")
        return
    first = next(iter(runs.values()))
    out = root / "reports" / f"{kind}-{first.dataset}-{first.preset}-{digest([p.name for p in runs])[:6]}"
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out.with_name(out.name + ".lock")):
        folders = list(runs)
        for config in ensembles:
            folders.append(root / f"{config.name()}-ensemble")
            paths = [root / member.name() for member in repeated(config, ENSEMBLE)]
            apply.ensemble(paths, folders[-1], config, corpus_for(config))
        print(report.write(folders, out, kind), flush=True)
        on_coco = first.split == "karpathy" and first.dataset in ("coco", "toy")
        if ensembles and on_coco and not (out / "test_server.zip").exists():
            try:
                apply.submit(folders[-1], out / "test_server.zip", device=first.device)
            except (UserError, FileNotFoundError) as error:
                say(f"no zip for the test server ({error}); `ratt.py submit {folders[-1]}` makes one later")
