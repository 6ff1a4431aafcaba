"""Continual image captioning: RATT and its baselines, and Semantic Compositional Networks.

With no command, trains one run. With no --dataset, on the toy data.
"""

# This file is the commands alone. The settings are in config.py, the methods in strategies.py, and the loop that runs
# them in train.py. Modules that need torch or matplotlib take seconds, so each command imports its own.

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import compare
import plan
from config import DATA_SETTINGS, INPUTS, VERSION, Config, configure, flag, idle_settings, settings_of
from data import PARTS, Image, read_dataset
from files import UserError, check_replaceable, exit_status, say
from flags import Parser, given, make_config, warn_if_idle
from page import Table
from runs import Results, RunFolder, default_folder

if TYPE_CHECKING:
    from api import *  # noqa: F403
    from apply import LoadedRun

__version__ = VERSION
REPORTS = ("paper", "scn", "beyond", "scores")


def __getattr__(name: str) -> Any:
    """The names in api.py, such as `ratt.Strategy`. They need torch, so they are imported on first use."""
    if not name.startswith("_"):
        import api

        if name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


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
    import train

    return train.run(config, out, listener=on_epoch, fresh=fresh)


def load(run: str | Path, encoder: str = "", device: str = "auto", precision: str = "auto") -> "LoadedRun":
    """A run's model and encoder. Its `caption(photos)` turns paths or PIL images into `caption --json`'s rows."""
    from apply import LoadedRun

    return LoadedRun(run, encoder, device, precision)


def train_command(argv: Sequence[str]) -> None:
    commands = [f"  {name:14}{command.__doc__}" for name, command in COMMANDS.items()]
    legend = "Defaults are in brackets. * is for RATT or ratt+ on COCO; other runs may have another."
    parser = Parser("", __doc__, "\n".join([legend, "", "commands, each with its own --help:", *commands]))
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
    import train

    train.run(config, out, fresh=args.fresh)
    print(compare.run_summary(compare.Run(out)))


def split_command(argv: Sequence[str]) -> None:
    """count each task's images and words"""
    parser = Parser("split", split_command.__doc__).add_settings(
        [*DATA_SETTINGS, "preset", "min_count", "tokens", "encoder"]
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.read(argv)
    config = configure(**given(args))

    def usable(images: list[Image]) -> set[str]:
        import features
        from hardware import choose

        if config.features or config.encoder == "boxes":
            return set(features.load(config, images, choose("cpu").device).rows)
        absent = [f"{image.path}: no such file" for image in images if not os.path.exists(image.path)]
        features.report_problems(absent, len(images), skip=True)
        return {str(image.id) for image in images if os.path.exists(image.path)}

    rows = [
        {"name": task.name}
        | {part: len(task.parts[part]) for part in PARTS}
        | {"vocabulary": len(task.tokens.vocabulary(config.min_count))}
        for task in read_dataset(config, usable if config.skip_missing else None).tasks
    ]
    table = Table("tasks", "Tasks", ["task", *PARTS, "vocabulary"], [list(map(str, row.values())) for row in rows])
    print(json.dumps({"tasks": rows}) if args.json else table.text())


def features_command(argv: Sequence[str]) -> None:
    """write the features of the tasks' images to a file, for --features"""
    settings = {*DATA_SETTINGS, "encoder", "video_encoder", "tokens", "device", "precision"} - {"features"}
    parser = Parser("features", features_command.__doc__).add_settings(settings)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    args = parser.read(argv)
    config = configure(**given(args))
    if args.out.is_dir() or (config.data and args.out.resolve().is_relative_to(config.data)):
        raise UserError("--out must name a file outside --data, which is never written to")
    check_replaceable(args.out, {"format.npy", "ids.npy", "features.npy", "encoder.npy"})
    import features
    from corpus import read_with_features
    from hardware import choose

    dataset, found = read_with_features(config, choose(config.device).device)
    matrix = found.matrix[list(found.rows.values())]
    features.save_npz(args.out, list(found.rows), matrix, found.encoder, found.checksum)
    print(f"{args.out}: {len(found.rows)} images of {len(dataset.tasks)} task(s), {found.matrix.shape[1]} numbers each")


def download_command(argv: Sequence[str]) -> None:
    """fetch COCO, or Flickr30k's annotations, and the encoder, into the cache"""
    parser = Parser("download", download_command.__doc__).add_settings(["split", "encoder"])
    parser.add_argument("--dataset", choices=["coco", "flickr30k"], required=True)
    config = configure(**given(parser.read(argv)))
    import checks
    import download

    try:
        checks.load_encoder(config)
    except UserError as error:  # the data is still of use, with another encoder or with ready features
        say(f"warning: {error}")
    download.ensure(config)
    print(config.data)


def report_command(argv: Sequence[str]) -> None:
    """make tables, figures and a page from run folders"""
    parser = Parser("report", report_command.__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--kind", choices=REPORTS, help="which tables and figures; by default, what suits the runs")
    parser.add_argument(
        "--label", type=_run_and_label, action="append", default=[], metavar="RUN=TEXT", help="name that run's method"
    )
    _add_report_flags(parser)
    args = parser.read(argv)
    import report

    print(report.write(args.runs, args.out, args.kind, against=args.against, plain=args.plain, labels=dict(args.label)))


def _add_report_flags(parser: Parser) -> None:
    parser.add_argument("--against", default="", metavar="LABEL", help="add each method's difference from this one")
    parser.add_argument("--plain", action="store_true", help="for your own paper: no notes on the published results")


def _run_and_label(text: str) -> tuple[Path, str]:
    """Either side may hold an = of its own."""
    for place, letter in enumerate(text):
        if letter == "=" and Path(text[:place]).is_dir() and text[:place] and text[place + 1 :].strip():
            return Path(text[:place]), text[place + 1 :].strip()
    raise argparse.ArgumentTypeError("write it as RUN=TEXT, where RUN is a run's folder")


def tag_pair(text: str) -> tuple[str, str]:
    old, _, new = (part.strip() for part in text.lower().partition("="))
    if not old or not new:
        raise argparse.ArgumentTypeError("write it as OLD=NEW")
    return old, new


def caption_command(argv: Sequence[str]) -> None:
    """caption photos, or folders of them, with a run"""
    parser = Parser("caption", caption_command.__doc__).add_settings(
        ["beam", "encoder", "skip_missing", "device", "precision"]
    )
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("files", nargs="+", metavar="PHOTO")
    parser.add_argument("--task", default="auto", metavar="NAME", help="by default auto: guessed for each photo")
    parser.add_argument("--only-tags", default="", metavar="A,B", help="set these tags to 1 and all others to 0")
    parser.add_argument(
        "--replace-tag",
        type=tag_pair,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="move a tag's probability to another",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.read(argv)
    import apply

    only = args.only_tags.lower().replace(",", " ").split()
    results = apply.caption(
        args.run, args.files, task=args.task, only_tags=only, replace_tags=args.replace_tag, **given(args)
    )
    if args.json:
        print(json.dumps(results))
        return
    for result in results:
        confidence = f" {result['confidence']:.0%}" if "confidence" in result else ""
        print(f"{result['file']}  [{result['task']}{confidence}]  {result['caption']}")
        if "tags" in result:
            print("    detected tags: " + ", ".join(f"{tag} ({p:.3f})" for tag, p in result["tags"].items()))


def ensemble_command(argv: Sequence[str]) -> None:
    """score runs as one ensemble, into a folder that works like a run's"""
    parser = Parser("ensemble", ensemble_command.__doc__).add_settings(["device"])
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN")
    args = parser.read(argv)
    first = Config.from_saved(RunFolder(args.runs[0]).results()["config"])
    config = replace(first, device=given(args).get("device", "auto"))
    import apply

    apply.ensemble(args.runs, args.out, config)
    print(compare.run_summary(compare.Run(args.out)))


def submit_command(argv: Sequence[str]) -> None:
    """write the zip that COCO's test server takes"""
    parser = Parser("submit", submit_command.__doc__).add_settings(["data", "encoder", "device"])
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.zip")
    args = parser.read(argv)
    import apply

    apply.submit(args.run, args.out, **given(args))
    print(args.out)


def fingerprints_command(argv: Sequence[str]) -> None:
    """train every method and decoder briefly, and compare the losses with the stored ones"""
    parser = Parser("fingerprints", fingerprints_command.__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=INPUTS / "fingerprints.json", metavar="FILE")
    parser.add_argument("--store", action="store_true", help="replace the stored losses, after an intended change")
    args = parser.read(argv)
    import fingerprints

    say(f"training {len(fingerprints.RUNS)} short toy runs on the CPU")
    if args.store:
        fingerprints.store(args.file)
    else:
        print(fingerprints.check(args.file))


def _grid_parser() -> Parser:
    parser = Parser("grid", grid_command.__doc__, "Other flags go to every run; a run's own flags win.").add_settings()
    repeats = {
        "run": "once per seed",
        "once": "with the first seed only",
        "ensemble": "five times, then as an ensemble",
    }
    for name, text in repeats.items():
        parser.add_argument(f"--{name}", action="append", default=[], metavar="'FLAGS'", help=f"a run to do {text}")
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="'--FLAG A,B,C'",
        help="try these values on the runs that read the setting, and keep the best on validation data",
    )
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="seeds for each --run")
    parser.add_argument("--only", default="", metavar="A,B", help="strategies or decoders to keep, such as ratt-soft")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at a time; 0 for as many as suit")
    parser.add_argument("--kind", choices=REPORTS, default="scores", help="which report to write")
    parser.add_argument("--out", type=Path, default=Path("runs"), metavar="DIR", help="holds the runs and reports/")
    parser.add_argument("--stored", type=Path, metavar="FILE", help="scores that the runs must come close to")
    parser.add_argument("--needs", default="", metavar="'FLAGS'", help="skip this grid if other flags contradict these")
    parser.add_argument("--shared", action="store_true", help="the flags go to several datasets: refuse one's paths")
    parser.add_argument("--part", action="store_true", help="one of several grids, so it may be left with no run")
    parser.add_argument("--dry-run", action="store_true", help="list the runs, and train none")
    parser.add_argument("--fresh", action="store_true", help="set the runs' folders aside, and start again")
    _add_report_flags(parser)
    return parser


def grid_command(argv: Sequence[str]) -> None:
    """train a list of runs and report on them; what reproduce.sh calls"""
    parser = _grid_parser()
    args = parser.read(argv)
    if not (1 <= args.seeds <= 1000 and 0 <= args.jobs <= 1000 and args.run + args.once + args.ensemble):
        parser.error("give at least one run, 1 to 1000 seeds, and up to 1000 jobs")
    planned = plan.make_plan(args)
    if not planned.every_run():
        return
    if args.dry_run:
        folders = plan.settled(plan.folders_of(planned.every_run(), args.out))
        print(*plan.listing(list(folders)), sep="\n")
        if further := sum(sweep.seeds - 1 for sweep in planned.sweeps):
            print(f"and {further} run(s) for the further seeds of the sweeps' winners")
        return
    import grid

    options = grid.Options(args.kind, args.out, args.jobs, fresh=args.fresh, stored=args.stored, flags=given(args))
    options.report = {"against": args.against, "plain": args.plain}
    # A worker repeats this program's command line, and so has whatever a user's script defines.
    if sys.argv[1:] == ["grid", *argv] and Path(sys.argv[0]).is_file():
        options.command = sys.argv
    grid.run_plan(planned, options)


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "split": split_command,
    "features": features_command,
    "download": download_command,
    "report": report_command,
    "caption": caption_command,
    "ensemble": ensemble_command,
    "submit": submit_command,
    "grid": grid_command,
    "fingerprints": fingerprints_command,
}


def _spin_briefly() -> None:
    """It is read when torch loads. docs/performance.md has the reason."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def main(argv: Sequence[str] | None = None) -> int:
    _spin_briefly()
    words = list(sys.argv[1:] if argv is None else argv)
    command = COMMANDS[words.pop(0)] if words and words[0] in COMMANDS else train_command
    return exit_status(lambda: command(words))


if __name__ == "__main__":
    sys.exit(main())
