"""Records: what they keep, what they leave out, and reports made from them."""

import gzip
import json
import shutil

import numpy as np
import pytest
from helpers import QUICK, ROOT, as_flags, read, rows_of, toy_rows, write_table

import data
import ratt
from base import UserError
from ratt_captioning.datasets import toy
from ratt_captioning.reports import page, report, scores
from ratt_captioning.reports.groups import check_comparable, group_runs
from ratt_captioning.reports.records import Record, open_runs, write_records
from ratt_captioning.reports.scores import Run
from ratt_captioning.storage import privacy
from ratt_captioning.storage.layouts import RecordFile, check_layout

pytestmark = pytest.mark.usefixtures("no_meteor")


def recorded(folders, out):
    return write_records(open_runs(folders), out)


def unzipped(file):
    return gzip.decompress(file.read_bytes()).decode()


def tables(paths, out, kind, **options):
    report.write(paths, out, kind, **options)
    return {path.name: path.read_text("utf-8") for path in out.iterdir() if path.suffix in (".csv", ".md", ".tex")}


@pytest.fixture
def no_pictures(monkeypatch):
    """Rendering is most of a report's time. Each figure leaves an empty file."""
    monkeypatch.setattr(page.Picture, "_rendered", lambda *_: b"")


@pytest.mark.parametrize(
    "kind, runs",
    [
        ("paper", [dict(strategy="ft"), dict(masks="soft"), dict(strategy="joint"), dict(recipe="authors")]),
        ("beyond", [dict(strategy="ft"), dict(), dict(seed=1)]),
        ("scn", [dict(strategy="ft", split="karpathy"), dict(strategy="ft", split="karpathy", decoder="lstm-rt2")]),
    ],
)
def test_records_give_the_very_tables_of_their_runs_also_beside_folders(kind, runs, trained, no_pictures, tmp_path):
    folders = [trained(**flags) for flags in runs]
    records = recorded(folders, tmp_path / "records")
    against = group_runs(open_runs(folders))[0].label
    right = tables(folders, tmp_path / "folders", kind, against=against)
    assert "[" in right["table_against.csv"]
    assert tables(records, tmp_path / "alone", kind, against=against) == right
    assert tables([records[0], *folders[1:]], tmp_path / "mixed", kind, against=against) == right

    def figures(name):
        return {path.stem for path in (tmp_path / name).glob("*.png")}

    examples = {"fig10_captions", "fig12_ft_beats_ratt", "fig_tag_editing", "fig_tags_and_features"}
    assert figures("alone") == figures("folders") - examples
    assert figures("mixed") == figures("folders") - {"fig12_ft_beats_ratt"}  # which needs fine-tuning's captions
    for folder, record in zip(folders, records, strict=True):
        np.testing.assert_array_equal(Record(record).draws("forgetting"), Run(folder).draws("forgetting"))
        check_layout(json.loads(unzipped(record)), RecordFile, record)


def test_a_record_of_a_table_has_no_caption_photo_or_path_and_outlives_its_run(no_pictures, tmp_path):
    shutil.copytree(toy.folder() / "train2014", tmp_path / "secret")
    rows = [(tmp_path / "secret" / image.split("/")[-1], caption, task) for image, caption, task in toy_rows()]
    table = write_table(tmp_path / "t.csv", [*rows, (tmp_path / "secret/gone.png", "a lost one", "blocks")])
    flags = QUICK | dict(data=table, encoder="pixels", out=tmp_path / "run")
    assert ratt.main([*as_flags(flags), "--skip-missing"]) == 0
    assert ratt.main(["record", str(tmp_path / "run"), "--out", str(tmp_path / "records")]) == 0
    right = tables([tmp_path / "run"], tmp_path / "report", "scores")
    assert str(tmp_path) not in (tmp_path / "report/index.html").read_text("utf-8")
    shutil.rmtree(tmp_path / "run")

    text = unzipped(tmp_path / "records/run.json.gz")
    assert [secret for secret in (str(tmp_path), "secret", ".png", *(row[1] for row in rows)) if secret in text] == []
    found = tables([tmp_path / "records"], tmp_path / "report", "scores")
    assert [name for name in right if found[name] != right[name]] == ["cider_by_image.csv"]
    assert "1 of 91 images are missing or unreadable; going on" in found["table_warnings.csv"]


@pytest.fixture
def on_coco(coco, tmp_path_factory):
    """Trains on the toy data as if it were COCO, and gives the run's folder."""
    out = tmp_path_factory.mktemp("on-coco")
    (out / "tasks.json").write_text(json.dumps(toy.TASKS))
    assert ratt.main(["features", "--split", "karpathy", "--out", str(out / "f.npz")]) == 0

    def run(name, **flags):
        tasks = {} if "split" in flags else dict(tasks=out / "tasks.json")
        ratt.fit(
            out / name, **QUICK | dict(dataset="coco", data=coco, preset="toy", features=out / "f.npz") | tasks | flags
        )
        return out / name

    return run


def test_a_users_data_in_cocos_layout_leaves_no_caption_in_a_record(on_coco, tmp_path_factory):
    [file] = recorded([on_coco("run", decoder="lstm-rt2")], tmp_path_factory.mktemp("records"))
    assert [word for word in ("floor", "sky", "wall", "yellow") if word in unzipped(file)] == []


def test_records_of_public_data_draw_the_very_examples_of_their_runs(on_coco, coco, tmp_path_factory, monkeypatch):
    known = {privacy.image_checksum(i.id, i.captions) for i in data.read_coco_images(coco, "val2014", {})}
    monkeypatch.setattr(privacy, "_public_checksums", lambda: known)
    one_task = dict(strategy="ft", split="karpathy")
    cases = {
        "fig12_ft_beats_ratt": [on_coco("ft", strategy="ft"), on_coco("ratt", masks="soft")],
        "fig_tag_editing": [on_coco("lstm", **one_task), on_coco("scn", **one_task, decoder="scn-lstm")],
    }
    for figure, folders in cases.items():
        out = tmp_path_factory.mktemp("records")
        for folder, file in zip(folders, recorded(folders, out), strict=True):
            run, record = Run(folder), Record(file)
            assert [len(record.examples[task]) for task in run.tasks] == [1, 1, 12][-len(run.tasks) :]
            for example in record.examples[run.tasks[0]]:
                assert example["captions"] == run.test_images(run.tasks[0])[example["place"]]["captions"][:1]
                assert example["written"][run.tasks[-1]] == run.captions(run.tasks[0])[example["place"]]
            assert record.results["tag_examples"] == run.results["tag_examples"]
        report.write([out], out / "report")
        page = (out / "report/index.html").read_text("utf-8")
        assert (out / f"report/{figure}.png").exists() and "COCO Consortium" in page
        assert f'href="https://cocodataset.org/#explore?id={example["id"] if len(run.tasks) > 1 else ""}' in page


@pytest.mark.parametrize("folder", ["coco-photos", "coco-official"])
def test_copies_of_coco_are_known_as_public_and_an_edited_caption_is_not(folder, sample):
    images = data.read_coco_images(sample / folder, "val2014", {})
    assert all(privacy.is_public(dict(id=i.id, captions=[c.upper() for c in i.captions[::-1]])) for i in images)
    assert not any(privacy.is_public(dict(id=i.id, captions=[*i.captions[1:], "My own."])) for i in images)


def test_each_test_image_has_its_cider_in_the_report(trained, no_pictures, tmp_path):
    report.write(recorded([trained()], tmp_path), tmp_path / "report")
    header, *rows = rows_of(tmp_path / "report/cider_by_image.csv")
    assert header == ["run", "method", "seed", "task", "number", "image", "CIDEr"]
    for place, task in enumerate(["blocks", "curves", "signs"]):
        own = [row for row in rows if row[3] == task]
        assert [int(row[5]) for row in own] == [e["image_id"] for e in read(trained() / f"captions/signs/{task}.json")]
        mean = read(trained() / "results.json")["test"]["CIDEr"][-1][place]
        assert np.mean([float(row[6]) for row in own]) == pytest.approx(mean, abs=1e-6)


def test_a_record_keeps_meteor_where_it_was_computed(trained, tmp_path, monkeypatch):
    shutil.copytree(trained(strategy="ft", split="karpathy"), tmp_path / "run")
    results = read(tmp_path / "run/results.json")
    results["config"]["dataset"] = "coco"  # the toy data gets no METEOR
    (tmp_path / "run/results.json").write_text(json.dumps(results))
    with monkeypatch.context() as patch:
        patch.setattr(scores, "meteor_obstacle", lambda: None)
        patch.setattr(scores, "meteor", lambda references, results: float("." in references[0][0]))
        [file] = recorded([tmp_path / "run"], tmp_path)
    assert Record(file).meteor["scores"] == [0]
    assert Record(file).authors_meteor["scores"] == [1]  # their references keep the full stop


def test_the_authors_cider_is_pycocoevalcaps_against_references_with_unk_and_punctuation(trained):
    peer = pytest.importorskip("pycocoevalcap.cider.cider").Cider()
    run = Run(trained())
    vocabulary = run.data["tasks"]["blocks"]["vocabulary"]
    vocabulary.remove("red")
    tokens = [[text.lower().replace(".", " .").split() for text in i["captions"]] for i in run.test_images("blocks")]
    references = [[" ".join(w if w in vocabulary else "<unk>" for w in one) for one in group] for group in tokens]
    results = [[caption] for caption in run.captions("blocks")]
    right, _ = peer.compute_score(dict(enumerate(references)), dict(enumerate(results)))
    assert run.authors_cider[0] == pytest.approx(right, abs=1e-6) != pytest.approx(run.final("CIDEr")[0])


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-20],
        lambda content: b"",
        lambda content: content[:500] + bytes(8) + content[508:],
        lambda content: gzip.compress(b"[]"),
        lambda content: gzip.compress(gzip.decompress(content).replace(b'"members":1', b'"members":2')),
        lambda content: gzip.compress(gzip.decompress(content).replace(b'{"format":', b'{"format":9')),
    ],
)
def test_a_damaged_record_gets_an_error_of_one_line(damage, trained, tmp_path, capsys):
    [file] = recorded([trained()], tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    capsys.readouterr()
    assert ratt.main(["report", str(tmp_path), "--out", str(tmp_path / "report")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: {file} ")


def test_no_record_replaces_that_of_another_run(trained, tmp_path):
    one, other = (shutil.copytree(trained(seed=seed), tmp_path / str(seed) / "run") for seed in (0, 1))
    with pytest.raises(UserError, match="would both become"):
        recorded([one, other], tmp_path)
    [file] = recorded([one], tmp_path)
    before = file.read_bytes()
    assert recorded([one], tmp_path) == [file]
    with pytest.raises(UserError, match="is the record of another run"):
        recorded([other], tmp_path)
    assert file.read_bytes() == before


def test_another_copy_of_coco_compares_with_a_record_and_other_test_images_do_not(coco, tmp_path):
    file = coco / "annotations/captions_val2014.json"
    original = read(file)
    photos = dict(dataset="coco", data=coco, preset="toy", tasks=tmp_path / "tasks.json", features=tmp_path / "f.npz")
    photos["tasks"].write_text(json.dumps(toy.TASKS))
    assert ratt.main(["features", "--out", str(photos["features"])]) == 0

    def run_on(name, annotations, **flags):
        file.write_text(json.dumps(original | {"annotations": annotations}))
        out = tmp_path.with_name(f"{tmp_path.name}-{name}")
        ratt.fit(out, **QUICK | photos | dict(epochs=1) | flags)
        return Run(out)

    entries = original["annotations"]
    [record] = map(Record, recorded([run_on("ours", entries).path], tmp_path.with_name("records")))
    copy = run_on("copy", [one | {"caption": one["caption"].upper()} for one in reversed(entries)], seed=1)
    check_comparable([record, copy])
    assert len(group_runs([record, copy])) == 2  # they are compared, and not pooled as seeds

    reworded = run_on("reworded", [one | {"caption": f"see {one['caption']}"} for one in entries])
    first = record.test_set["ids"]["blocks"][0]
    fewer = run_on("fewer", [one for one in entries if str(one["image_id"]) != first])
    for other in (reworded, fewer):
        with pytest.raises(UserError, match="has other images or captions"):
            check_comparable([record, other])


def test_our_records_are_small_and_open():
    files = sorted(ROOT.glob("results/*/*"))
    assert files and max(file.stat().st_size for file in files) < 200_000
    for record in map(Record, files):
        each = [np.mean(scored["cider"]) for scored in record.per_image]
        assert each == pytest.approx(record.final("CIDEr"), abs=1e-6)


def test_the_lead_over_the_lookup_adds_up_where_seeds_were_encoded_in_different_precisions(tmp_path):
    report.write([ROOT / "results/hundred-vlm"], tmp_path)
    _, (_, *cells) = rows_of(tmp_path / "table_lookup.csv")
    cider, lookup, lead = (float(cell.split()[0]) for cell in cells[:3])
    assert cider - lookup == pytest.approx(lead, abs=0.0015)
