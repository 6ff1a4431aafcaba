"""Continual image captioning: RATT and its baselines, and Semantic Compositional Networks."""

# The commands, and `main`, `fit` and `load` for scripts. torch and matplotlib take seconds to import, so each command
# imports what it needs once its flags have been read.

import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from base import UserError, say
from config import VERSION, flag
from data import PARTS
from ratt_captioning.commands import flags as cli
from ratt_captioning.commands import plan
from ratt_captioning.commands.datasets import counts_of, export_features, tasks_of
from ratt_captioning.commands.flags import Parser, given, make_config, warn_if_idle
from ratt_captioning.datasets.download import DOWNLOADS, fetch
from ratt_captioning.errors import exit_status
from ratt_captioning.reports.page import Table
from ratt_captioning.reports.records import open_runs, write_records
from ratt_captioning.reports.scores import Run
from ratt_captioning.reports.tables import run_summary
from ratt_captioning.settings import DATA_SETTINGS, INPUTS, configure, idle_settings, settings_of
from ratt_captioning.storage.folder import RunFolder, default_folder
from ratt_captioning.storage.layouts import Results, config_from

if TYPE_CHECKING:
    from ratt_captioning.api import *  # noqa: F403
    from ratt_captioning.commands.caption import LoadedRun

__version__ = VERSION
_EXAMPLES = """
  %(prog)s --strategy lwf --lambda 1                  one run on the toy data
  %(prog)s --strategy ratt --dataset coco --data DIR  one run on COCO
  %(prog)s --data captions.csv                        one run on your own photos"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. With none named, that is `train_command`."""
    _spin_briefly()
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] not in COMMANDS:
        return exit_status(lambda: train_command(words), words)
    command = COMMANDS[words[0]]
    return exit_status(lambda: command(Parser(words[0], command.__doc__), words[1:]), words)


def fit(
    out: str | Path | None = None,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
    fresh: bool = False,
    **flags: Any,
) -> Results:
    """Train as the command does, and return the content of results.json. Flags are named as `Config`'s fields.

    `on_epoch` is given each epoch's row of curves.csv.
    """
    _spin_briefly()
    config = make_config(flags)
    warn_if_idle(flags, [config])
    from ratt_captioning.commands.run import train_run

    return train_run(config, out, listener=on_epoch, fresh=fresh)


def load(run: str | Path, encoder: str = "", device: str = "auto", precision: str = "auto") -> "LoadedRun":
    """A finished run. Its `caption(photos)` turns paths, PIL images or features into `caption --json`'s rows."""
    from ratt_captioning.commands.caption import LoadedRun

    return LoadedRun(run, encoder, device, precision)


def __getattr__(name: str) -> Any:
    """The names in api.py, such as `ratt.Strategy`. They need torch, so they are imported on first use."""
    if not name.startswith("_"):
        from ratt_captioning import api

        if name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def train_command(argv: Sequence[str]) -> None:
    commands = [f"  {name:14}{command.__doc__}" for name, command in COMMANDS.items()]
    legend = "Defaults are in brackets. * is for RATT on COCO; other runs may have another, which --dry-run shows."
    about = [str(__doc__), "", "commands, each with its own --help:", *commands, "", legend]
    parser = Parser("", "\n".join(about), usage=_EXAMPLES)
    parser.add_settings().add_argument("--dry-run", action="store_true", help="print the settings that would be used")
    parser.add_argument("--out", metavar="RUN", help="the run folder; by default under runs/, named after the settings")
    parser.add_argument("--fresh", action="store_true", help="set the folder's run aside, and start again")
    args = parser.read(argv)
    config = make_config(given(args))
    warn_if_idle(given(args), [config])
    out = Path(args.out) if args.out else default_folder(config, Path("runs"))
    if args.dry_run:
        idle = idle_settings(config)
        for name, value in settings_of(RunFolder(out).settings_for(config)).items():
            if value != "" and name not in idle:
                print(flag(name), value)
        return
    if config.dataset == "toy":
        say("Training on the toy data. For COCO add --dataset coco --data DIR, or run: bash reproduce.sh coco")
    from ratt_captioning.commands.run import train_run

    train_run(config, out, fresh=args.fresh)
    print(run_summary(Run(out)))


def grid_command(_: Parser, argv: Sequence[str]) -> None:
    """train a list of runs and report on them; what reproduce.sh calls"""
    args = plan.grid_parser().read(argv)
    planned = plan.make_plan(args)
    if not planned.every_run():
        return
    if args.stage == "plan":
        print(*plan.listing(plan.settled(plan.folders_of(planned.every_run(), args.out)), args.kind), sep="\n")
        return
    from ratt_captioning.commands import grid

    options = grid.Options(args.kind, args.out, args.jobs, stored=args.stored, flags=given(args), records=args.records)
    options.report = {"against": args.against, "plain": args.plain}
    # A worker repeats this program's command line, and so has whatever a user's script defines.
    if sys.argv[1:] == ["grid", *argv] and Path(sys.argv[0]).is_file():
        options.command = sys.argv
    if args.dry_run:
        print(grid.described(planned, options))
        return
    if args.fresh and args.stage != "train":
        grid.set_aside(planned, args.out)
    if args.stage != "set-aside":
        grid.run_plan(planned, options)


def report_command(parser: Parser, argv: Sequence[str]) -> None:
    """make tables, figures and a page from run folders and records"""
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run, a record or a folder of records")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--kind", choices=cli.REPORTS, help="which tables and figures; by default, what suits the runs")
    parser.add_list("--label", "RUN=TEXT", "name that run's method", type=cli.run_and_label)
    cli.add_report_flags(parser)
    args = parser.read(argv)
    from ratt_captioning.reports import report

    options = dict(against=args.against, plain=args.plain, labels=dict(args.label))
    print(report.write(args.runs, args.out, args.kind, **options).headlines)


def tables_command(parser: Parser, argv: Sequence[str]) -> None:
    """draw both papers' tables and figures from our records, with no training"""
    parser.add_argument("--out", type=Path, default=Path("runs"), metavar="DIR", help="the pages go into DIR/tables")
    out = parser.read(argv).out / "tables"
    from ratt_captioning.reports import front

    print(front.write_all(out))


def record_command(parser: Parser, argv: Sequence[str]) -> None:
    """keep what a report needs of each run, as one small file"""
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    args = parser.read(argv)
    print(*write_records(open_runs(args.runs), args.out), sep="\n")


def caption_command(parser: Parser, argv: Sequence[str]) -> None:
    """caption photos, or folders of them, with a run"""
    parser.add_settings(["beam", "encoder", "skip_missing", "device", "precision"])
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("files", nargs="+", metavar="PHOTO")
    parser.add_argument("--task", default="", metavar="NAME", help="by default it is guessed for each photo")
    parser.add_argument("--show-tags", action="store_true", help="print the tags that were detected")
    parser.add_argument("--only-tags", default="", metavar="A,B", help="set these tags to 1 and all others to 0")
    parser.add_list("--replace-tag", "OLD=NEW", "move a tag's probability to another", type=cli.tag_pair)
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.read(argv)
    from ratt_captioning.commands.caption import as_lines

    flags = given(args)
    run = load(args.run, **{name: flags.pop(name) for name in flags.keys() & {"encoder", "device", "precision"}})
    only = args.only_tags.lower().replace(",", " ").split()
    results = run.caption(args.files, task=args.task, only_tags=only, replace_tags=args.replace_tag, **flags)
    print(json.dumps(results) if args.json else "\n".join(as_lines(result, args.show_tags) for result in results))


def score_command(parser: Parser, argv: Sequence[str]) -> None:
    """score a run on another table's test rows, or on all its rows"""
    reading = ["data", "photos", "columns", "encoding", "paragraphs", "features", "encoder", "skip_missing"]
    parser.add_settings([*reading, "beam", "device", "precision"])
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for each task's captions and references, as COCO's")
    args = parser.read(argv)
    if "data" not in given(args):
        raise UserError("name the table to score with --data")
    from ratt_captioning.commands.caption import score

    print(score(args.run, given(args), args.out).text())


def split_command(parser: Parser, argv: Sequence[str]) -> None:
    """count each task's images and words"""
    parser.add_settings([*DATA_SETTINGS, "preset", "min_count", "tokens", "encoder"])
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.read(argv)
    config = configure(**given(args))
    rows = [counts_of(task, config.min_count) for task in tasks_of(config)]
    table = Table("tasks", "Tasks", ["task", *PARTS, "vocabulary"], [list(map(str, row.values())) for row in rows])
    print(json.dumps({"tasks": rows}) if args.json else table.text())


def features_command(parser: Parser, argv: Sequence[str]) -> None:
    """write the features of the tasks' images to a file, for --features"""
    settings = {*DATA_SETTINGS, "encoder", "video_encoder", "decoder", "tokens", "device", "precision"} - {"features"}
    parser.add_settings(settings)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    args = parser.read(argv)
    config = configure(**given(args))
    print(export_features(config, args.out))


def download_command(parser: Parser, argv: Sequence[str]) -> None:
    """fetch COCO, or Flickr30k's annotations, and the encoder, into the cache"""
    parser.add_settings(["split", "encoder", "decoder"])
    parser.add_argument("--dataset", choices=list(DOWNLOADS), required=True)
    config = configure(**given(parser.read(argv)))
    from ratt_captioning.commands.preflight import load_encoder

    try:
        load_encoder(config)
    except UserError as error:  # the data is still of use, with another encoder or with ready features
        say(f"warning: {error}")
    fetch(config)
    print(config.data)


def ensemble_command(parser: Parser, argv: Sequence[str]) -> None:
    """score runs as one ensemble, into a folder that works like a run's"""
    parser.add_settings(["device"])
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN")
    args = parser.read(argv)
    first = config_from(RunFolder(args.runs[0]).results()["config"])
    config = replace(first, device=given(args).get("device", "auto"))
    from ratt_captioning.commands.run import ensemble

    ensemble(args.runs, args.out, config)
    print(run_summary(Run(args.out)))


def submit_command(parser: Parser, argv: Sequence[str]) -> None:
    """write the zip that COCO's test server takes"""
    parser.add_settings(["data", "encoder", "device"])
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.zip")
    args = parser.read(argv)
    from ratt_captioning.commands.caption import submit

    submit(args.run, args.out, **given(args))
    print(args.out)


def fingerprints_command(parser: Parser, argv: Sequence[str]) -> None:
    """train every method and decoder briefly, and compare the losses with the stored ones"""
    parser.add_argument("file", nargs="?", type=Path, default=INPUTS / "fingerprints.json", metavar="FILE")
    parser.add_argument("--store", action="store_true", help="replace the stored losses, after an intended change")
    args = parser.read(argv)
    from ratt_captioning.commands import fingerprints

    say(f"training {len(fingerprints.RUNS)} short toy runs on the CPU")
    if args.store:
        fingerprints.store(args.file)
    else:
        print(fingerprints.check(args.file))


COMMANDS = {name.removesuffix("_command"): run for name, run in list(vars().items()) if name.endswith("_command")}
del COMMANDS["train"]


def _spin_briefly() -> None:
    """OpenMP's threads spin while they wait, which is slow beside another process. torch reads this as it loads."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")


if __name__ == "__main__":
    sys.exit(main())
