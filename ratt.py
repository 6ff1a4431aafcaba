"""Continual image captioning: RATT and its baselines, and Semantic Compositional Networks.

With no command, trains one run. With no --dataset, on the toy data.
"""

# This file is the command line alone. The settings are in config.py, the methods in strategies.py, and the loop that
# runs them in train.py. Modules that need torch or matplotlib take seconds, so each command imports its own.

import argparse
import json
import os
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import Field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import compare
from config import _DEFAULTS, _METHODS, _SETTINGS, DATA_SETTINGS, Config, _defaults, _idle, _tidied, configure, flag
from data import PARTS, Image, read_dataset
from files import UserError, _check_replaceable, exit_status, say
from page import Table
from runs import RunFolder

if TYPE_CHECKING:
    from apply import _Loaded

REPORTS = ("paper", "scn", "beyond", "scores")


def load(run: str | Path, encoder: str = "", device: str = "auto", precision: str = "auto") -> "_Loaded":
    """A run's model and encoder. Its `caption(photos)` turns paths or PIL images into `caption --json`'s rows."""
    from apply import _Loaded

    return _Loaded(run, encoder, device, precision)


def _settings() -> dict[str, Field[Any]]:
    return _SETTINGS | {name: spec for method in _METHODS.values() for name, spec in method.settings.items()}


def _help(name: str, spec: Field[Any]) -> str:
    default = _defaults(dict(preset="paper", dataset="coco", strategy="ratt")).get(name, spec.default)
    varies = any(name in values for _, where, values in _DEFAULTS if where != "* * *")
    note = f" [{compare.shown(default)}{'*' * varies}]" if default != "" and default is not False else ""
    return (spec.metadata["help"] + note).replace("%", "%%")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, epilog: str = "") -> None:
        name = f"{Path(sys.argv[0]).name} {command}".strip()
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(name, description=description, epilog=epilog, formatter_class=layout, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")

    def add_settings(self, only: Collection[str] | None = None) -> "Parser":
        """A flag per setting. One that is not given stays absent, for the preset to fill."""
        section: argparse._ActionsContainer = self
        for name, spec in _settings().items():
            if only is None and (group := spec.metadata["group"]):
                section = self.add_argument_group(group)
            if only is None or name in only:
                kind, choices = type(spec.default), spec.metadata["choices"]
                how: dict[str, Any] = {"action": "store_true"}
                if kind is not bool:
                    word = None if choices else {int: "N", float: "X", str: "NAME"}[kind]
                    how = {"type": kind, "choices": choices, "metavar": word}
                text = _help(name, spec) if only is None else spec.metadata["help"]
                place = section if name in _SETTINGS else self
                place.add_argument(flag(name), dest=name, default=argparse.SUPPRESS, help=text, **how)
        return self


def given(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _settings() if hasattr(args, name)}


def _warn_if_idle(names: Collection[str], configs: Sequence[Config]) -> None:
    for name in names:
        if all(reasons := [_idle(config).get(name, "") for config in configs]):
            say(f"warning: {flag(name)} has no effect with {' or '.join(dict.fromkeys(reasons))}")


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
    legend = "Defaults are in brackets. * is for RATT on COCO; other presets, datasets and strategies change it."
    parser = Parser("", __doc__, "\n".join([legend, "", "commands, each with its own --help:", *commands]))
    parser.add_settings().add_argument("--dry-run", action="store_true", help="print the settings that would be used")
    parser.add_argument("--out", metavar="RUN", help="the run folder; by default under runs/, named after the settings")
    args = parser.parse_args(argv)
    config = make_config(given(args))
    _warn_if_idle(given(args), [config])
    out = Path(args.out or Path("runs", config.name()))
    if args.dry_run:
        values, idle = RunFolder(out).settings_for(config)._values(), _idle(config)
        print(
            *(f"{flag(name)} {value}" for name, value in values.items() if value != "" and name not in idle), sep="\n"
        )
        return
    if config.dataset == "toy":
        say("Training on the toy data. For COCO add --dataset coco --data DIR, or run: bash reproduce.sh coco")
    import train

    train.run(config, out)
    print(compare.run_summary(compare.Run(out)))


def split_command(argv: Sequence[str]) -> None:
    """count each task's images and words"""
    parser = Parser("split", split_command.__doc__).add_settings([*DATA_SETTINGS, "min_count", "tokens", "encoder"])
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(argv)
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
    settings = {*DATA_SETTINGS, "encoder", "video_encoder", "device"} - {"features"}
    parser = Parser("features", features_command.__doc__).add_settings(settings)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    args = parser.parse_args(argv)
    config = configure(**given(args))
    if config.data and args.out.resolve().is_relative_to(config.data) or args.out.is_dir():
        raise UserError("--out must name a file outside --data, which is never written to")
    _check_replaceable(args.out, {"format.npy", "ids.npy", "features.npy", "encoder.npy"})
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
    config = configure(**given(parser.parse_args(argv)))
    import checks
    import download

    try:
        checks._load_encoder(config)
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
    args = parser.parse_intermixed_args(argv)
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


def _parsed(line: str) -> dict[str, Any]:
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UserError(f"cannot read the flags {line!r}: {error}; close the quote") from error
    return given(Parser("", None).add_settings().parse_args(words))


def _grid_parser() -> Parser:
    parser = Parser("grid", grid_command.__doc__, "Other flags go to every run; a run's own flags win.").add_settings()
    repeats = {
        "run": "once per seed",
        "once": "with the first seed only",
        "ensemble": "five times, then as an ensemble",
    }
    for name, text in repeats.items():
        parser.add_argument(f"--{name}", action="append", default=[], metavar="'FLAGS'", help=f"a run to do {text}")
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="seeds for each --run")
    parser.add_argument("--only", default="", metavar="A,B", help="strategies or decoders to keep, such as ratt-soft")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at a time; 0 for as many as suit")
    parser.add_argument("--kind", choices=REPORTS, default="scores", help="which report to write")
    parser.add_argument("--out", type=Path, default=Path("runs"), metavar="DIR", help="holds the runs and reports/")
    parser.add_argument("--stored", type=Path, metavar="FILE", help="scores that the runs must come close to")
    parser.add_argument("--needs", default="", metavar="'FLAGS'", help="skip this grid if other flags contradict these")
    parser.add_argument("--shared", action="store_true", help="the flags go to several datasets: refuse one's paths")
    return parser


def _chosen(args: argparse.Namespace, common: dict[str, Any]) -> list[list[Config]]:
    """The settings of each --run, --once and --ensemble that --only keeps."""
    lists = [
        [(own, make_config(common | own)) for own in map(_parsed, f)] for f in (args.run, args.once, args.ensemble)
    ]
    every = [pair for pairs in lists for pair in pairs]
    for own, config in every:
        _warn_if_idle(own, [config])
    _warn_if_idle(common, [config for _, config in every])
    for name in (name for name in common if all(name in own for own, _ in every)):
        say(f"warning: {flag(name)} has no effect, since each run sets its own; --only keeps some of the runs")

    names = {c: {c.strategy, c.decoder, f"ratt-{c.masks}" if c.strategy == "ratt" else c.strategy} for _, c in every}
    only, known = set(args.only.replace(",", " ").split()), set().union(*names.values())
    if only - known:
        raise UserError(f"--only {min(only - known)}: choose from {', '.join(sorted(known))}")
    return [[config for _, config in pairs if not only or only & names[config]] for pairs in lists]


def grid_command(argv: Sequence[str]) -> None:
    """train a list of runs and report on them; what reproduce.sh calls"""
    parser = _grid_parser()
    args = parser.parse_args(argv)
    if not (1 <= args.seeds <= 1000 and 0 <= args.jobs <= 1000 and args.run + args.once + args.ensemble):
        parser.error("give at least one run, 1 to 1000 seeds, and up to 1000 jobs")
    common, needs = given(args), _parsed(args.needs)
    if args.shared and common.keys() & {"data", "features"}:
        raise UserError("this spans several datasets; give --data and --features to one target at a time")
    if other := [name for name, value in _tidied(needs).items() if _tidied(common).get(name, value) != value]:
        say(f"leaving out {len(args.run)} run(s) that need another {flag(other[0])}")
        return
    runs, once, ensembles = _chosen(args, needs | common)
    import grid

    program = sys.argv[0] if list(argv) == sys.argv[2:] else __file__  # a user's script has their strategies
    configs = [c for config in runs for c in grid.repeated(config, args.seeds)] + once
    grid.run_all(configs, ensembles, args.kind, args.out, args.jobs, [program, "grid", *argv], args.stored)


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
    if "OMP_WAIT_POLICY" not in os.environ:  # read when torch loads; docs/performance.md has the reason
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    words = list(sys.argv[1:] if argv is None else argv)
    command = COMMANDS[words.pop(0)] if words and words[0] in COMMANDS else train_command
    return exit_status(lambda: command(words))


if __name__ == "__main__":
    sys.exit(main())
