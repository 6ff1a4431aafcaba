"""One run, from its settings to its folder: beginning it, going on with it, adding tasks, or joining several."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from base import UserError, digest, say
from fast import Hardware, choose
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.commands.caption import load_model
from ratt_captioning.files import write_whole
from ratt_captioning.methods.networks import NETWORKS, NetworkDecoder
from ratt_captioning.settings import Config, experiment_of, settings_of, varied_settings
from ratt_captioning.storage.code import Code, code_of
from ratt_captioning.storage.folder import RunFolder, default_folder
from ratt_captioning.storage.layouts import History, Results, config_from
from ratt_captioning.storage.older import other_data, score_history_again, with_masks_rounded
from ratt_captioning.training.corpus import Corpus
from ratt_captioning.training.scorecard import Scorecard, decodes_alike, decoding_of, finish, warn_of_settings
from strategies import strategy_for
from train import learn_tasks


def train_run(
    config: Config,
    out: str | Path | None = None,
    corpus: Corpus | None = None,
    listener: Callable[[dict[str, Any]], object] | None = None,
    fresh: bool = False,
) -> Results:
    """Train, or go on training, into a run folder; return the content of its results.json.

    After each epoch, `listener` is given its row of curves.csv.
    `fresh` first sets aside a run that the folder holds.
    """
    folder = RunFolder(out or default_folder(config, Path("runs")))
    if fresh:
        code_for(config)  # refuses a misspelt strategy while the run is still in place
        folder.set_aside(config)
    config = folder.settings_for(config)
    folder.check(config, code=code_for(config))
    hardware = choose(config.device, config.precision)
    if corpus is None or corpus.key != Corpus.key_of(config):
        corpus = Corpus(config, hardware.device)

    identity = corpus.identity()
    code = code_for(config, corpus)
    history: History | None = None
    if config.from_:
        model, history = go_on_from(config, corpus, hardware)
        if not folder.has("run.json"):  # an earlier version began such runs
            _check_new_tasks(config, corpus, history)
        identity["--from run"] = digest(history)
        code = code._replace(earlier=RunFolder(config.from_).read("run.json")["edits"].split(", "))
    else:
        model = Captioner(config, hardware, corpus.width, corpus.encoder, corpus.rows)
        model.encoder_checksum = corpus.encoder_checksum

    if folder.finished:
        folder.check(config, identity, code)
        folder.own_checkpoint(choose("cpu").device)
        say(f"{folder.path} is finished")
        if code.users and folder.read("run.json")["code"] is None:
            say("warning: an earlier version made it, so we cannot tell whether your code has changed; see --fresh")
        return folder.results()
    with folder.claimed(config, identity, code):
        if folder.has("checkpoint.pt"):
            saved = folder.load_to_go_on(hardware.device)
            model = Captioner.from_saved(saved["model"], hardware, config)
            history = saved["record"]
        elif history:
            _inherit(history, config, folder)
        card = Scorecard(folder, corpus, history)
        card.listener = listener
        score_history_again(card.history, folder.test_captions)
        warn_of_settings(config, [task for task in card.tasks if task.name not in model.learned])
        learn_tasks(model, card)
        finish(model, card, corpus)
    return folder.results()


def code_for(config: Config, corpus: Corpus | None = None) -> Code:
    """What a run would be made with, and given its corpus, that of its features. It refuses a bad strategy."""
    networks = [NETWORKS[config.decoder], NetworkDecoder] if config.decoder in NETWORKS else []
    return code_of(strategy_for(config), *networks, modules=[finish.__module__, corpus.module if corpus else ""])


def go_on_from(config: Config, corpus: Corpus, hardware: Hardware) -> tuple[Captioner, History]:
    """The model and record of the run that --from names, checked against the new data."""
    earlier = RunFolder(config.from_)
    earlier.results()  # refuses an unfinished run
    saved = earlier.load_to_go_on(hardware.device)
    if saved["others"]:
        raise UserError(f"{earlier.path} is an ensemble; go on from its members instead")
    model = Captioner.from_saved(with_masks_rounded(saved["model"], config), hardware, config)
    model.check_features(earlier.path, corpus.shape, corpus.encoder, corpus.encoder_checksum)
    return model, saved["record"]


def _check_new_tasks(config: Config, corpus: Corpus, history: History) -> None:
    learned = {name.casefold(): name for name in history["data"]}
    for task in corpus.tasks:
        old = learned.get(task.name.casefold())
        if old and old != task.name:
            how = "if they are one, spell them alike, and if not, give it a new task name"
            raise UserError(f"{config.from_} has learned {old!r}, and here a task is {task.name!r}; {how}")
        if old and history["data"][old]["fingerprint"] != task.fingerprint:
            how = "give its rows a new task name to learn them, or leave them out"
            raise UserError(f"{config.from_} learned {old!r} from other captions, and a task takes no more; {how}")
    if all(task.name in history["data"] for task in corpus.tasks):
        how = "give new rows a new task name, or train on the whole table again without --from"
        raise UserError(f"{config.from_} has learned all of these tasks already; {how}")


def _inherit(history: History, config: Config, folder: RunFolder) -> None:
    """Take over the earlier run's captions, and note what a report must know of that run."""
    for file in Path(config.from_).glob("captions/*/*.json"):
        write_whole(folder.path / file.relative_to(config.from_), file.read_bytes())
    begun = RunFolder(config.from_).read("run.json")
    earlier = config_from(begun["config"])
    history["lineage"] = digest(history.get("lineage", ""), experiment_of(earlier), begun["data"].get("features"))
    history["warnings"] = RunFolder(config.from_).read("data.json")["warnings"]
    for row in history["rows"]:
        row.setdefault("decoding", decoding_of(earlier))
    if not decodes_alike(decoding_of(earlier), config):
        say(f"warning: {config.from_} has another --beam, --max-words or --unk, so its tasks get no forgetting")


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
        if folder.finished:
            folder.own_checkpoint(choose("cpu").device)
        else:
            model, *others = (load_model(member.path, hardware) for member in members.values())
            model.others += [one for other in others for one in (other, *other.others)]
            configs = [config_from(found["config"]) for found in results]
            card = Scorecard(folder, corpus)
            card.history["differing"] = {
                name: list(dict.fromkeys(str(settings_of(c).get(name)) for c in configs))
                for name in varied_settings(list(map(experiment_of, configs)))
            }
            card.add_row(model, "all")
            card.save(model)
            finish(model, card, corpus)
    return folder.results()
