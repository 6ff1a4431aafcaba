"""Continual image captioning: RATT and its baselines, and Semantic Compositional Networks.

With no command, trains one run. With no --dataset, on the toy data.
"""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NoReturn

import compare
from config import _SETTINGS, DATA_SETTINGS, Config, configure, flag, unread_settings
from data import PARTS, Image, read_dataset
from files import UserError, exit_status, say
from page import Table
from runs import RunFolder

# Modules that need torch or matplotlib are imported by the commands that use them: they take seconds.

REPORTS = ("paper", "scn", "beyond", "scores")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, epilog: str = "") -> None:
        name = f"{Path(sys.argv[0]).name} {command}".strip()
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(name, description=description, epilog=epilog, formatter_class=layout, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")

    def add_settings(self, only: Collection[str] | None = None) -> "Parser":
        """A flag per field of `Config`. One that is not given stays absent, for the preset to fill."""
        for spec in _SETTINGS.values():
            if only is None or spec.name in only:
                how: dict[str, Any] = {"action": "store_true"}
                if spec.type is not bool:
                    choices = spec.metadata["choices"]
                    name = {int: "N", float: "X", str: "NAME"}[type(spec.default)]
                    how = {"type": spec.type, "choices": choices, "metavar": None if choices else name}
                self.add_argument(
                    flag(spec.name), dest=spec.name, default=argparse.SUPPRESS, help=spec.metadata["help"], **how
                )
        return self


def given(args: argparse.Namespace) -> dict[str, Any]:
    return {spec.name: getattr(args, spec.name) for spec in _SETTINGS.values() if hasattr(args, spec.name)}


def make_config(flags: dict[str, Any]) -> Config:
    if not flags.get("from_"):
        return configure(**flags)
    earlier = compare.Run(flags["from_"])
    config = configure(replace(earlier.config, encoder=earlier.data["encoder"]), **flags)
    if not (earlier.data["encoder"] or config.features or flags.get("encoder")):
        raise UserError(f"{earlier.folder.path} read features of an unnamed encoder; give --features or --encoder")
    return config


def train_command(argv: Sequence[str]) -> None:
    commands = [f"  {name:10}{command.__doc__}" for name, command in COMMANDS.items()]
    parser = Parser("", __doc__, "\n".join(["commands, each with its own --help:", *commands])).add_settings()
    parser.add_argument("--out", metavar="RUN", help="the run folder; by default under runs/, named after the settings")
    args = parser.parse_args(argv)
    config = make_config(given(args))
    for name in sorted(given(args).keys() & unread_settings(config.strategy)):
        say(f"warning: {flag(name)} has no effect with --strategy {config.strategy}")
    if config.dataset == "toy":
        say("Training on the toy data. For COCO add --dataset coco --data DIR, or run: bash reproduce.sh coco")
    import train

    out = Path(args.out or Path("runs", config.name()))
    train.run(config, out)
    print(compare.run_summary(compare.Run(out)))


def split_command(argv: Sequence[str]) -> None:
    """count each task's images and words"""
    parser = Parser("split", split_command.__doc__).add_settings([*DATA_SETTINGS, "min_count"])
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(argv)
    config = configure(**given(args))

    def usable(images: list[Image]) -> set[str]:
        import features
        from hardware import choose

        if config.features:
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
    settings = {*DATA_SETTINGS, "encoder", "video_encoder", "device"} - {"features"}
    parser = Parser("features", features_command.__doc__).add_settings(settings)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    args = parser.parse_args(argv)
    config = configure(**given(args))
    if config.data and args.out.resolve().is_relative_to(config.data) or args.out.is_dir():
        raise UserError("--out must name a file outside --data, which is never written to")
    import features
    from corpus import read_with_features
    from hardware import choose

    dataset, found = read_with_features(config, choose(config.device).device)
    features.save_npz(args.out, list(found.rows), found.matrix[list(found.rows.values())], found.encoder)
    print(f"{args.out}: {len(found.rows)} images of {len(dataset.tasks)} task(s), {found.matrix.shape[1]} numbers each")


def download_command(argv: Sequence[str]) -> None:
    """fetch COCO, or Flickr30k's annotations, into the cache"""
    parser = Parser("download", download_command.__doc__).add_settings(["split"])
    parser.add_argument("--dataset", choices=["coco", "flickr30k"], required=True)
    config = configure(**given(parser.parse_args(argv)))
    import download

    download.ensure(config)
    print(config.data)


def report_command(argv: Sequence[str]) -> None:
    """make tables, figures and a page from run folders"""
    parser = Parser("report", report_command.__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--kind", choices=REPORTS, help="which tables and figures; by default, what suits the runs")
    args = parser.parse_args(argv)
    import report

    print(report.write(args.runs, args.out, args.kind))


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
    parser.add_argument("photos", nargs="+", metavar="PHOTO")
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
    args = parser.parse_intermixed_args(argv)
    import apply

    only = args.only_tags.lower().replace(",", " ").split()
    results = apply.caption(
        args.run, args.photos, task=args.task, only_tags=only, replace_tags=args.replace_tag, **given(args)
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
    args = parser.parse_args(argv)
    config = replace(
        Config.from_saved(RunFolder(args.runs[0]).results()["config"]), device=given(args).get("device", "auto")
    )
    import apply

    apply.ensemble(args.runs, args.out, config)
    print(compare.run_summary(compare.Run(args.out)))


def submit_command(argv: Sequence[str]) -> None:
    """write the zip that COCO's test server takes"""
    parser = Parser("submit", submit_command.__doc__).add_settings(["data", "encoder", "device"])
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.zip")
    args = parser.parse_args(argv)
    import apply

    apply.submit(args.run, args.out, **given(args))
    print(args.out)


def grid_command(argv: Sequence[str]) -> None:
    """train a list of runs and report on them; what reproduce.sh calls"""
    parser = Parser("grid", grid_command.__doc__, "Other flags go to every run; a run's own flags win.").add_settings()
    for name, text in (
        ("run", "once per seed"),
        ("once", "with the first seed only"),
        ("ensemble", "five times, then as an ensemble"),
    ):
        parser.add_argument(f"--{name}", action="append", default=[], metavar="'FLAGS'", help=f"a run to do {text}")
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="seeds for each --run")
    parser.add_argument("--kind", choices=REPORTS, default="scores", help="which report to write")
    parser.add_argument("--out", type=Path, default=Path("runs"), metavar="DIR", help="holds the runs and reports/")
    args = parser.parse_args(argv)
    if args.seeds < 1 or not args.run + args.once + args.ensemble:
        parser.error("give at least one run and one seed")
    run_parser = Parser("", None).add_settings()
    runs, once, ensembles = (
        [make_config(given(args) | given(run_parser.parse_args(shlex.split(line)))) for line in lines]
        for lines in (args.run, args.once, args.ensemble)
    )
    import grid

    grid.run_all(
        [c for config in runs for c in grid.repeated(config, args.seeds)] + once, ensembles, args.kind, args.out
    )


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "split": split_command,
    "features": features_command,
    "download": download_command,
    "report": report_command,
    "caption": caption_command,
    "ensemble": ensemble_command,
    "submit": submit_command,
    "grid": grid_command,
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command = COMMANDS[words.pop(0)] if words and words[0] in COMMANDS else train_command
    return exit_status(lambda: command(words))


if __name__ == "__main__":
    sys.exit(main())
