"""The SCN poster's tables and example panels."""

from collections.abc import Sequence

from config import PAPER_DECODERS, decoder_of
from data import facts_of
from ratt_captioning.reports import figures
from ratt_captioning.reports.groups import SPREAD, Group, intervals_note, method_name, without_meteor
from ratt_captioning.reports.page import Item, Table
from ratt_captioning.reports.ratt_paper import PUBLISHED, with_photos, written
from ratt_captioning.reports.scores import Run, number
from ratt_captioning.reports.tables import betters, claims_table, together

COLUMNS = {"Bleu_1": "B-1", "Bleu_2": "B-2", "Bleu_3": "B-3", "Bleu_4": "B-4", "METEOR": "METEOR", "CIDEr": "CIDEr"}


def _label(key: str, is_video: bool = False) -> str:
    """From a `row_key`. On video, the clip feature is joined to the frames'."""
    decoder, comma, rest = key.partition(",")
    label = decoder_of(decoder).label + comma + rest
    return label.replace("LSTM-R", "LSTM-CR") if is_video else label


def row_key(group: Group) -> str:
    members = group.first.results["members"]
    return f"{group.config.decoder}, ensemble of {members}" if members > 1 else group.config.decoder


def row_label(group: Group, groups: Sequence[Group]) -> str:
    if group.named:
        return group.label
    name = _label(row_key(group), facts_of(group.config.dataset).is_video)
    one_method = len({method_name(other.config) for other in groups}) == 1
    only_decoders_differ = all(other.details.keys() <= {"decoder", "members", "aids"} for other in groups)
    mixed_ensemble = any(other.first.results["differing"] for other in groups)
    is_unique = [row_key(other) for other in groups].count(row_key(group)) == 1
    if one_method and only_decoders_differ and is_unique and not mixed_ensemble:
        return name
    return f"{name} ({group.label})"


def claims(groups: Sequence[Group]) -> list[Item]:
    """Where a decoder ran with several settings, its best on validation data stands for it."""
    ranked = sorted(groups, key=lambda group: group.validation[-1, 0])
    best = {_label(row_key(group)): group for group in ranked}
    ensembles = [(name, name.split(", ")[0]) for name in best if ", ensemble" in name]
    pairs = {
        "Tags help": [("LSTM-RT2", "LSTM-R")],
        "Composing the weights helps": [("SCN-LSTM", "LSTM-RT2")],
        "The feature helps beside the tags": [("SCN-LSTM", "SCN-LSTM-T")],
        "An ensemble is above its members": ensembles,
    }
    rows = [[claim, *together(betters(best, "CIDEr", own))] for claim, own in pairs.items()]
    return claims_table(rows, "Figures are on test data.", groups)


def poster_table(groups: Sequence[Group]) -> Table:
    dataset = groups[0].config.dataset
    published = PUBLISHED["scn"].get(dataset, PUBLISHED["scn"]["coco"])
    source = "published" if dataset in PUBLISHED["scn"] else "published on COCO"
    keys = [key for key in COLUMNS if not facts_of(dataset).is_video or key not in ("Bleu_1", "Bleu_2", "Bleu_3")]

    def published_row(name: str, key: str) -> list[str]:
        values = dict(zip(COLUMNS, published[key], strict=True))
        return [f"{name}, {source}", "", *(number(values[k]) for k in keys)]

    rows = [published_row("Best of CVPR 2016", "Best of CVPR 2016")] * any(group.has_learned for group in groups)
    for group in groups:
        cells = [group.score_cells(key)[0] for key in keys]
        rows.append([row_label(group, groups), str(len(group.runs)), *cells])
        if row_key(group) in published and group.has_learned:
            rows.append(published_row(rows[-1][0], row_key(group)))
    note = f"Test scores. {SPREAD} {intervals_note(groups)} {without_meteor(groups)}".strip()
    scores = [COLUMNS[key] for key in keys]
    best = dict.fromkeys(scores, "highest")
    return Table("table_poster", "The poster's table", ["model", "seeds", *scores], rows, note, best)


def not_run() -> list[Item]:
    """The poster's tables that we have no records for, with their published figures."""
    server, video = PUBLISHED["test server"], PUBLISHED["scn"]["msvd"]
    server_rows = [[f"{name}, published", *map(number, row)] for name, row in server.items()]
    video_rows = [[f"{_label(key, True)}, published", *map(number, row[3:])] for key, row in video.items()]
    header = ["model", *COLUMNS.values()]
    no_server = "We have no scores: only the server has the references. Its zip comes from: python ratt.py submit RUN"
    no_video = "We have no scores: we had only 53 clips. At full size: bash reproduce.sh video --data DIR"
    return [
        Table("table_test_server", "COCO's test server", [*header[:-1], "ROUGE-L", "CIDEr"], server_rows, no_server),
        Table("table_video", "Youtube2Text", ["model", *header[4:]], video_rows, no_video),
    ]


def panels(tagged: Run, runs: dict[str, Run]) -> list[Item]:
    [task] = tagged.tasks
    edited = []
    compared = []
    for example in tagged.results["tag_examples"][task]:
        name = example["image_id"]
        [image] = [image for image in tagged.examples[task] if image["id"] == name]
        tags = [("Detected tags", ""), ("", ", ".join(f"{tag} ({p:.3f})" for tag, p in example["tags"].items()))]
        tags += [("A reference", ""), ("", image["captions"][0])]
        edits = [("as detected", written(tagged, task, name, task))]
        edits += [(edit, caption or "(empty)") for edit, caption in example["edits"].items()]
        edited.append(figures.Example(name, image["photo"], [tags, edits]))
        captions = [(_label(decoder), written(run, task, name, task)) for decoder, run in runs.items()]
        compared.append(figures.Example(name, image["photo"], [tags, captions]))
    if not edited:
        return []
    note = "Test images, drawn by a fixed rule."
    how = f"{note} {_label(tagged.config.decoder)} with only some tags, or with one replaced (old=new)."
    adding = "What the tags add, and what the visual feature adds"
    editing = with_photos("fig_tag_editing", "Composing and editing tags", edited, how, tagged)
    return [editing, with_photos("fig_tags_and_features", adding, compared, note, tagged)]


def items(groups: Sequence[Group]) -> list[Item]:
    found: list[Item] = [*claims(groups), poster_table(groups)]
    single = [group for group in groups if group.first.results["members"] == 1]
    runs = {group.config.decoder: group.with_captions for group in single if group.with_captions}
    if tagged := [runs[name] for name in PAPER_DECODERS if name in runs and runs[name].results["tag_examples"]]:
        found += panels(tagged[-1], runs)
    return found
