"""One run, from its settings to its folder: beginning it, going on with it, or adding tasks to another."""

from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

from config import Config
from ratt_captioning.captioning.captioner import Captioner, code_for
from ratt_captioning.errors import UserError, say
from ratt_captioning.files import digest, write_whole
from ratt_captioning.hardware import Hardware, choose
from ratt_captioning.settings import experiment_of
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.layouts import PRIVATE, History, Results, config_from
from ratt_captioning.storage.naming import default_folder
from ratt_captioning.storage.older import score_history_again, with_masks_rounded
from ratt_captioning.training.corpus import Corpus
from ratt_captioning.training.scorecard import Scorecard, decodes_alike, decoding_of
from train import OnEpoch, learn_tasks


def train_run(
    config: Config,
    out: str | Path | None = None,
    corpus: Corpus | None = None,
    on_epoch: OnEpoch = lambda captions, seconds: None,
    listener: Callable[[dict[str, Any]], object] | None = None,
    fresh: bool = False,
) -> Results:
    """Train, or go on training, into a run folder; return the content of its results.json.

    After each epoch, `on_epoch` is told its pace and `listener` is given its row of curves.csv.
    `fresh` first sets aside a run that the folder holds.
    """
    folder = RunFolder(out or default_folder(config, Path("runs")))
    if fresh:
        code_for(config)  # refuses a misspelt strategy while the run is still in place
        folder.set_aside(config)
    config = folder.settings_for(config)
    code = code_for(config)
    folder.check(config, code=code)
    hardware = choose(config.device, config.precision)
    if corpus is None or corpus.key != Corpus.key_of(config):
        corpus = Corpus(config, hardware.device)

    identity = corpus.identity()
    history: History | None = None
    if config.from_:
        model, history = go_on_from(config, corpus, hardware)
        identity["--from run"] = digest(history)
    else:
        model = Captioner(config, hardware, corpus.width, corpus.encoder, corpus.rows)
        model.encoder_checksum = corpus.encoder_checksum

    if folder.finished:
        folder.check(config, identity)
        for name in filter(folder.has, ("checkpoint.pt", PRIVATE)):
            folder.intact(name)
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
        card = Scorecard(folder, corpus, hardware, history)
        card.listener = listener
        score_history_again(card.history, folder.test_captions)
        learn_tasks(model, card, on_epoch)
    return folder.results()


def go_on_from(config: Config, corpus: Corpus, hardware: Hardware) -> tuple[Captioner, History]:
    """The model and record of the run that --from names, checked against the new data."""
    earlier = RunFolder(config.from_)
    earlier.results()  # refuses an unfinished run
    saved = earlier.load_to_go_on(hardware.device)
    if saved["others"]:
        raise UserError(f"{earlier.path} is an ensemble; go on from its members instead")
    model = Captioner.from_saved(with_masks_rounded(saved["model"], config), hardware, config)
    model.check_features(earlier.path, corpus.shape, corpus.encoder, corpus.encoder_checksum)
    learned = [head.name for head in model.heads]
    new = [task.name for task in corpus.tasks if task.name not in learned]
    if not new:
        raise UserError(
            f"{earlier.path} has learned all of these tasks already, and a task takes no more photos later; "
            "give the new rows a new task name, or train on the whole table again without --from"
        )
    for name, old in product(new, learned):
        if name.casefold() == old.casefold():
            say(
                f"warning: task {name!r} will be learned as a new one beside {old!r}; if they are one, spell them alike"
            )
    return model, saved["record"]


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
