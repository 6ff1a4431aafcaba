"""All that runs of earlier versions need. What they stored is brought to today's form as it is read."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import data
from base import UserError
from config import EDITION, SETTINGS, VERSION, Trait, Values, method_of
from evaluate import SCORER, VISIBLE, References, count_grams, length_penalty, words
from ratt_captioning.settings import INPUTS, Config, defaults_for, download_folder, having, settings_of, unread_settings
from ratt_captioning.storage.layouts import History, Results, TaskSummary, config_from


class Rules(data.Rules):
    """With the rules for a user's table, for encoders and for masks."""

    def __init__(self, edition: int = EDITION) -> None:
        super().__init__(edition)
        self.several_caption_columns = edition >= 2
        self.split_of_any_name = edition >= 2  # a column of train, val and test is the split
        self.lists_in_cells = edition >= 2
        self.records_in_cells = edition >= 3
        self.folder_column = edition >= 3  # Karpathy's `filepath` is the folder of `filename`
        self.other_spellings = edition >= 3  # a photo is found without its suffix, or with an accent encoded otherwise
        self.copies_together = edition >= 3  # byte-equal photos are drawn into one part
        self.subjects_together = edition >= 4  # so are those of one group, and a few that share all their captions
        self.drawn_parts_stay = edition >= 4  # in later tasks and under --from, whatever their table's split says
        self.part_folders = edition >= 4  # folders named train, val and test are the split
        self.drops_parted_copies = edition >= 4  # a training photo is left out if the table's split holds its copy out
        self.searches_subfolders = edition >= 4  # of --photos
        self.loose_endings = edition >= 5  # and of the table's folder, also for another machine's path
        self.follows_subjects = edition >= 5  # under any spelling of their group, and under --from
        self.caption_files = edition >= 5  # a.caption is read as a.txt is
        self.knows_looks = edition >= 6  # a photo is known by its thumbnail; no held-out one's view is trained on
        self.strict_reading = edition >= 6  # of ragged rows, of prompts under any key, and of a folder that is missing
        self.hides_small_means = edition >= 6  # a task of few photos is not centred, since checkpoints hold that mean

        self.follows_checkpoint = edition >= 3  # a ResNet takes the colours' mean and deviation from its config.json
        self.mean_token = edition >= 3  # a model with no class token gives its mean token, which must be steady
        self.resnet_in_bf16 = edition >= 3
        self.transformers_in_bf16 = edition >= 4
        self.masks_keep_values = edition >= 4  # hard masks close the smallest, and do not round the others


TODAY = Rules()

# This list is closed. A run that lacks any other setting was made before that was added, and ran under its default.
FORMAT_1_SETTINGS = frozenset({
    "strategy", "recipe", "lambda_", "masks", "s_max", "mask_layers", "temperature", "fisher_captions", "memory",
    "rehearsals", "own_form", "budget", "own", "first_share", "later_share", "own_scale", "dataset", "data", "photos",
    "columns", "encoding", "paragraphs", "encoder", "video_encoder", "features", "images", "skip_missing", "tasks",
    "split", "order", "min_count", "tokens", "photo_rules", "from_", "preset", "decoder", "centre", "embedding",
    "hidden", "factors", "tags", "tag_folds", "init_range", "dropout", "epochs", "first_epochs", "batch", "lr",
    "schedule", "clip", "select", "patience", "beam", "max_words", "neighbours", "unk", "curves", "seed", "device",
    "precision",
})  # fmt: skip
# Those of them that the first versions lacked, with the values that their runs had.
_LACKED_SETTINGS: Values = dict(
    recipe="ours", own_form="low-rank", photos="", columns="", encoding="", images="", order="", tokens=1,
    centre="none", schedule="constant", unk=True, curves="all", neighbours=0, paragraphs=False,
)  # fmt: skip
# A run that does not list the settings which its strategy ignores has left each of those at this value.
_UNREAD_VALUES = dict(
    lambda_=0.0, masks="hard", s_max=400.0, mask_layers="all", temperature=1.0, fisher_captions=2000, memory=200,
    rehearsals=1, own_form="low-rank", budget=0.05, own="image,embed,input,recurrent,classifier,bias",
    first_share=0.9, later_share=0.25, own_scale=2.0,
)  # fmt: skip
EQUAL_JUDGES = "only it proposes"  # the trust in the model of a task that was learned before version 0.4
_SATURATED = 1e4  # an A whose mask is exactly 1
# What pickle calls to rebuild numpy's numbers and arrays, which earlier releases stored in a strategy's memory.
NUMPY_TYPES: list[Any] = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0], np.ndarray, np.dtype]
NUMPY_TYPES += [type(np.dtype(code)) for code in "?bBhHiIlLqQefd"]


def rules_of(config: Config) -> Rules:
    return Rules(config.tokens)


def photo_rules_of(config: Config) -> Rules:
    """The encoder's. They stay under --from, since the weights have learned from its features."""
    return Rules(config.photo_rules)


# Missing keys.


def upgraded(name: str, content: dict[str, Any]) -> dict[str, Any]:
    """A run's file with every key that today's has. A damaged one is left for `check_layout` to name."""
    with suppress(KeyError, TypeError, AttributeError):
        if name == "run.json":
            code = content.get("code") if "edits" in content else None  # else a checksum that we cannot compute
            return (
                {"version": "0.1.0", "edits": ""}
                | content
                | {"code": code, "config": whole_settings(content["config"])}
            )
        if name == "data.json":
            return {"warnings": [], "checksums": {}, "subjects": {}} | content
        if name == "checkpoint.pt":  # its `record` stays, since a run that goes on from it has a checksum of that
            return content | {"model": _model(content["model"]), "others": list(map(_model, content["others"]))}
        return _results(content) if name == "results.json" else content
    return content


def whole_settings(saved: Values) -> Values:
    added_since = {name.rstrip("_"): spec.default for name, spec in SETTINGS.items() if name not in FORMAT_1_SETTINGS}
    saved = added_since | _LACKED_SETTINGS | saved
    saved.setdefault("photo_rules", saved["tokens"])
    for name in ("images", "tasks"):  # the files in inputs/ were in docs/
        path = Path(saved.get(name, ""))
        if path.parent.name == "docs" and (INPUTS / path.name).exists() and not path.exists():
            saved[name] = str(path.parent.with_name("inputs") / path.name)
    return saved


def _results(content: dict[str, Any]) -> dict[str, Any]:
    saved = whole_settings(content["config"])
    unread = [name for name, value in _UNREAD_VALUES.items() if saved[name.rstrip("_")] == value]
    method = {"label": saved["strategy"], "ours": False, "unread": unread} | content.get("method", {})
    lacked = {"decoded_alike": [True for _ in content["after"]], "scorer": 1, "lineage": "", "differing": {}}
    lacked |= {"rivals": {}, "consensus": {}, "untrained": {}}
    return lacked | content | {"config": saved, "method": method}


def _model(saved: dict[str, Any]) -> dict[str, Any]:
    lacked: dict[str, Any] = dict(encoder_checksum="", captions_as="", frozen="", rows=1, classifier=None, spellings={})
    lacked["held_out"] = [None for _ in saved["heads"]]
    lacked_in_heads = {"mean": None, "parent": None, "max_words": saved["config"]["max_words"]}
    heads = [lacked_in_heads | head for head in saved["heads"]]
    neighbours = saved.get("neighbours", {})
    neighbours |= {task: [*kept, EQUAL_JUDGES] for task, kept in neighbours.items() if len(kept) == 2}
    return lacked | saved | {"config": whole_settings(saved["config"]), "heads": heads, "neighbours": neighbours}


def rounded_masks(masks: Any) -> Any:
    """What `RATT.hardened` did before edition 4."""
    return (masks > 0.5).float()


def with_masks_rounded(saved: dict[str, Any], going_on: Config) -> dict[str, Any]:
    """A model for --from, which follows today's rules. Masks that were rounded must be 0 or 1 under those too."""
    config = config_from(saved["config"])
    kept_values = rules_of(config).masks_keep_values
    has_hard_masks = config.masks == "hard" and "masks" in method_of(config.strategy).reads
    if has_hard_masks and kept_values and not rules_of(going_on).masks_keep_values:
        raise UserError(f"--tokens {going_on.tokens} would round the old tasks' masks and change their captions")
    if config.masks == "hard" and not kept_values:
        for own in (head["own"] for head in saved["heads"] if "attention" in head["own"]):
            own["attention"] = (own["attention"] > 0) * 2 * _SATURATED - _SATURATED
    return saved


def by_equal_judges(own: Sequence[str], places: Sequence[int], kept: References) -> str:
    """The consensus before version 0.4: of a model's captions, the one nearest to the others and to some photos'."""
    sentences = [*map(words, own), *(sentence for place in places for sentence in kept.references[place])]
    similarity = np.zeros((len(own), len(sentences)))
    for grams, frequency in zip(count_grams(sentences), kept.frequencies, strict=True):
        codes, column = np.unique(grams.code, return_inverse=True)
        times = np.zeros((len(sentences), len(codes)))
        times[grams.sentence, column] = grams.times
        vectors = times * np.log((1 + kept.size) / np.maximum(frequency[codes], 1))
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)
        once = vectors[: len(own)] / times[: len(own)].clip(min=1)  # a repeat earns nothing
        similarity += once @ vectors.T
    lengths = np.array(list(map(len, sentences)))
    similarity *= length_penalty(lengths[: len(own), None] - lengths)
    return own[int((similarity.sum(1) - similarity.diagonal()).argmax())]


def other_data(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Where two `Corpus.identity` differ. A folder with no checksum of its photos or tokens is taken at its word."""
    unknown = {"photos", "tokens"} - stored.keys()
    return [key for key in {**now, **stored} if stored.get(key) != now.get(key) and key not in unknown]


# Other defaults.


def is_earlier(version: str) -> bool:
    then, now = ([int(number) for number in re.findall(r"\d+", text)] for text in (version, VERSION))
    return then < now


def with_lacked_settings(asked: Config, stored: Config) -> Config:
    """`asked` as the version that began `stored` would have read it: some of today's values did not exist."""
    lacked = {*having(Trait.EDITION), "unk"}
    on_coco = defaults_for(replace(asked, dataset="coco")).get("max_words", Config.max_words)
    if asked.max_words == 0 and stored.max_words == on_coco:  # which was a table's too
        lacked.add("max_words")
    return replace(asked, **{name: getattr(stored, name) for name in lacked - asked.given_by_flags})


def kept_settings(stored: Config, asked: Config) -> Config:
    """A folder that an earlier version began keeps its value of each setting that no flag gives.

    The device is chosen anew, and so are the places that follow from the cache's or from that of --data.
    """
    anew = {*asked.given_by_flags, "device"} - unread_settings(asked.strategy)
    if Path(stored.data).parts[-2:] == Path(asked.data).parts[-2:] == download_folder(stored.dataset).parts[-2:]:
        anew.add("data")
    if asked.features:
        anew.add("features")
    values = settings_of(asked)
    ours = {name: values[name] for name in anew & SETTINGS.keys()}
    added = dict(stored.added) | {name: value for name, value in asked.added if name in anew}
    return replace(stored, **ours, added=tuple(added.items()), given_by_flags=asked.given_by_flags)


# Another scorer. Only a run's test captions are stored, so only they can be scored again.

_Captions = Callable[[str, str, int], list[str]]  # `RunFolder.test_captions`


def _scored_again(tasks: Mapping[str, TaskSummary], afters: Sequence[str], captions: _Captions) -> Iterator[Any]:
    """For each row and each task that it has captions of, their scores by today's rules."""
    for task, summary in tasks.items():
        references = References.of([image["captions"] for image in summary["test"]])
        for row, after in enumerate(afters):
            if written := captions(after, task, len(summary["test"])):
                yield row, task, references.scores(list(map(words, written)))


def score_results_again(results: Results, tasks: Callable[[], Mapping[str, TaskSummary]], captions: _Captions) -> bool:
    """Return whether that changed a score visibly. The validation scores are then no longer comparable."""
    if results["scorer"] == SCORER:
        return False
    before = np.array(results["test"]["CIDEr"], float)
    for row, task, scores in _scored_again(tasks(), results["after"], captions):
        for key, value in scores.items():
            results["test"][key][row][results["tasks"].index(task)] = value
    return bool((abs(np.array(results["test"]["CIDEr"], float) - before) > VISIBLE).any())


def score_history_again(history: History, captions: _Captions) -> None:
    """For a run that goes on. Where a test score changes visibly, the task's other scores in that row are left out."""
    if history.get("scorer") == SCORER:
        return
    rows = history["rows"]
    for row, task, scores in _scored_again(history["data"], [row["after"] for row in rows], captions):
        stored = rows[row]["test"].get(task, {})
        if stored and any(abs(value - stored[key]) > VISIBLE for key, value in scores.items()):
            rows[row]["val"].pop(task, None)
            rows[row]["test_auto"].pop(task, None)
        if stored:
            rows[row]["test"][task] = stored | scores
    history["scorer"] = SCORER
