"""A checkpoint is the file that people share, so all that a run keeps of the user's data goes into a file beside it."""

from typing import Any

from ratt_captioning.files import digest
from ratt_captioning.settings import shareable_settings, without_folder
from ratt_captioning.storage.layouts import Checkpoint

_Content = dict[str, Any]


def parted(checkpoint: Checkpoint) -> tuple[_Content, _Content]:
    """The content of checkpoint.pt, and that of private_data.pt."""
    models = [checkpoint["model"], *checkpoint["others"]]
    first, *others = (model | _shareable(model) for model in models)
    kept_back = [{key: model[key] for key in _shareable(model)} for model in models]
    belongs_to = digest(checkpoint["record"])
    public = {"model": first, "others": others, "belongs_to": belongs_to}
    return public, {"models": kept_back, "record": checkpoint["record"], "belongs_to": belongs_to}


def _shareable(model: _Content) -> _Content:
    """The entries of `Captioner.saved` that hold data or paths, as checkpoint.pt has them.

    A strategy's memory stays only if its own hooks caption with it, and then without what replay keeps by task.
    """
    tasks = {head["name"] for head in model["heads"]}
    needed = {key: value for key, value in model["memory"].items() if key not in tasks}
    return {
        "config": shareable_settings(model["config"]),
        "encoder": without_folder(model["encoder"]),
        "memory": {} if model["captions_as"] else needed,
        "neighbours": {},
        "spellings": {task: tables | {"pairs": {}} for task, tables in model["spellings"].items()},
        "held_out": [None for _ in tasks],
    }


def joined(public: _Content, private: _Content | None) -> _Content:
    """The inverse of `parted`. Without its private part, a checkpoint has no `record`."""
    if not private:
        return public
    models = zip([public["model"], *public["others"]], private["models"], strict=True)
    first, *others = (model | kept_back for model, kept_back in models)
    return {"model": first, "others": others, "record": private["record"]}
