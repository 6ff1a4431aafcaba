"""Parsing and tokenising all of COCO takes half a minute, so it is done once for the same files and the same code."""

import inspect
import io
import os
import pickle
from collections.abc import Callable
from contextlib import redirect_stderr
from importlib.metadata import version
from pathlib import Path

from config import Config
from ratt_captioning.datasets.tasks import Dataset
from ratt_captioning.errors import say
from ratt_captioning.files import cache_folder, cached, digest, stamp, write_whole
from ratt_captioning.settings import DATA_SETTINGS
from ratt_captioning.storage.older import rules_of
from ratt_captioning.text import Tokens

Reader = Callable[[Path, Config], Dataset]


def _write(path: Path, content: object) -> None:
    write_whole(path, pickle.dumps(content))


def parsed_once(reader: Reader) -> Reader:
    def read(root: Path, config: Config) -> Dataset:
        code = [Path(inspect.getfile(reader)), Path(inspect.getfile(Tokens)), *Path(__file__).parent.glob("*.py")]
        files = [*root.glob("*.json"), *root.glob("annotations/*.json"), *code]
        settings = [getattr(config, name) for name in DATA_SETTINGS]
        files += [Path(value) for value in settings if isinstance(value, str) and os.path.isfile(value)]
        key = digest(str(root), sorted(map(stamp, files)), settings, rules_of(config), version("nltk"))
        path = cache_folder() / "annotations" / f"{key}.pickle"

        def parse() -> tuple[Dataset, list[str]]:
            with redirect_stderr(io.StringIO()) as said:
                dataset = reader(root, config)
            for task in dataset.tasks:
                task.rules = rules_of(config)
                _ = task.tokens, task.fingerprint  # so that they are cached too
            return dataset, said.getvalue().splitlines()

        dataset, notices = cached(path, parse, _write, lambda path: pickle.loads(path.read_bytes()))
        for notice in notices:
            say(notice)
        return dataset

    return read
