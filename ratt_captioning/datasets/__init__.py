"""What the package adds to data.py's datasets: the toy data, a user's table, and a cache of COCO's annotations."""

import io
import os
import pickle
from contextlib import redirect_stderr
from importlib.metadata import version
from pathlib import Path

from base import digest, say
from config import VERSION
from data import FACTS, READERS, Dataset, Facts, folders_under, read_coco
from ratt_captioning.datasets import toy
from ratt_captioning.datasets.table import read_table
from ratt_captioning.files import cache_folder, cached, stamp, write_whole
from ratt_captioning.settings import DATA_SETTINGS, Config
from ratt_captioning.storage.code import edits_in
from ratt_captioning.storage.older import Rules


def read_toy(root: Path, config: Config) -> Dataset:
    return read_coco(root if config.data else toy.folder(), config)


def read_coco_once(root: Path, config: Config) -> Dataset:
    """Parsing and tokenising all of COCO takes half a minute, so it is done once for the same files and code."""
    listed = [entry for level in folders_under(root) for entry in level]
    files = [folder / name for folder, names in listed for name in names if name.endswith((".json", ".zip"))]
    places = [(str(folder), bool(names)) for folder, names in listed]  # where photos may lie
    settings = [getattr(config, name) for name in DATA_SETTINGS]
    files += [Path(value) for value in settings if isinstance(value, str) and os.path.isfile(value)]
    code = [VERSION, edits_in(read_coco.__module__), config.tokens, version("nltk")]
    path = cache_folder() / "annotations" / f"{digest(places, sorted(map(stamp, files)), settings, code)}.pickle"

    def parse() -> tuple[Dataset, list[str]]:
        with redirect_stderr(io.StringIO()) as said:
            dataset = read_coco(root, config)
        for task in dataset.tasks:
            task.rules = Rules(config.tokens)
            _ = task.tokens, task.fingerprint  # so that they are cached too
        return dataset, said.getvalue().splitlines()

    def write(path: Path, content: object) -> None:
        write_whole(path, pickle.dumps(content))

    dataset, notices = cached(path, parse, write, lambda path: pickle.loads(path.read_bytes()))
    for notice in notices:
        say(notice)
    return dataset


READERS.update(coco=read_coco_once, toy=read_toy, table=read_table)
FACTS.update(toy=Facts("toy data", tasks=toy.TASKS), table=Facts("own data"))
