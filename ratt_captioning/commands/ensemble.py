"""`ensemble`: several runs scored as one."""

from collections.abc import Sequence
from pathlib import Path

from config import Config
from ratt_captioning.commands.caption import load_models
from ratt_captioning.errors import UserError, say
from ratt_captioning.files import digest
from ratt_captioning.hardware import choose
from ratt_captioning.settings import experiment_of, settings_of, varied_settings
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.layouts import Results, config_from
from ratt_captioning.storage.older import other_data
from ratt_captioning.training.corpus import Corpus
from ratt_captioning.training.scorecard import Scorecard


def ensemble(runs: Sequence[str | Path], out: str | Path, config: Config, corpus: Corpus | None = None) -> Results:
    """Score runs together into a folder that is used like any run's. `config` is the first member's."""
    hardware = choose(config.device, config.precision)
    folder = RunFolder(out)
    results = [RunFolder(run).results() for run in runs]
    members: dict[str, RunFolder] = {}
    for member, found in zip(map(RunFolder, runs), results, strict=True):
        if members.setdefault(digest(found["config"], found["test"]), member) is not member:
            say(f"warning: {member.path} is a run that was named already; it counts once")
    corpus = corpus or Corpus(config, hardware.device)
    for member in members.values():
        if set(other_data(member.read("run.json")["data"], corpus.identity())) - {"--from run", "members"}:
            raise UserError(f"{member.path} was trained on other data than {config.data or 'the toy data'} now holds")
    with folder.claimed(config, corpus.identity() | {"members": digest([found["test"] for found in results])}):
        if not folder.finished:
            models = [model for member in members.values() for model in load_models(member.path, hardware)]
            configs = [config_from(found["config"]) for found in results]
            card = Scorecard(folder, corpus, hardware, None)
            card.history["differing"] = {
                name: list(dict.fromkeys(str(settings_of(c).get(name)) for c in configs))
                for name in varied_settings(list(map(experiment_of, configs)))
            }
            card.add_row(models, "all")
            first, *others = (model.saved() for model in models)
            folder.save("checkpoint.pt", {"model": first, "others": others, "record": card.history})
            card.finish(models)
    return folder.results()
