"""reproduce.sh: each target's plan, the fingerprints before it, and the stored scores after it."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import (
    QUICK,
    ROOT,
    as_flags,
    change,
    checkout_without_fingerprints,
    copy_of_the_checkout,
    read,
    reproduce,
    rows_of,
)

import config
import ratt
import strategies
from base import UserError
from config import PAPER_DECODERS, PAPER_METHODS
from ratt_captioning.commands import fingerprints, stored_scores
from ratt_captioning.datasets import toy
from ratt_captioning.files import locked
from ratt_captioning.reports.records import open_runs
from ratt_captioning.reports.scores import Run
from ratt_captioning.settings import INPUTS, configure, download_folder
from ratt_captioning.storage.folder import run_name
from strategies import STRATEGIES


def planned(*words):
    """The names of a target's run folders, without their checksums."""
    done = reproduce(*words, "--dry-run", "--stage", "plan", "--out", "nowhere")
    assert done.returncode == 0, done.stderr
    return [name.rsplit("-", 1)[0] for name in re.findall(r"^\[\d+\] nowhere/(\S+)", done.stdout, re.M)]


@pytest.mark.parametrize(
    "words, count, one",
    [
        ("smoke", 6 + 2, "toy-toy-scn-lstm-ft-seed0"),
        ("lite", 7, "coco-lite-lstm-ratt-lambda5000-soft-seed0"),
        ("lite --recipe authors", 4, "coco-lite-lstm-ewc-authors-lambda10-seed0"),
        ("coco --seeds 2", 2 * (6 + 4) + 3 + 3, "coco-paper-lstm-lwf-authors-lambda1-seed1"),
        ("flickr30k", 6 + 4 + 3, "flickr30k-paper-lstm-ewc-authors-lambda20-seed0"),
        ("scn", 7 + 4, "coco-scn-scn-lstm-ft-seed4"),
        ("video --data .", 7 + 4, "msvd-scn-lstm-rt2-ft-seed0"),
        ("beyond", 5 + 3, "coco-paper-lstm-ratt+-seed0"),
        ("beyond --only replay", 1, "coco-paper-lstm-replay-seed0"),
        ("all", 16 + 11 + 8 + 13, "flickr30k-paper-lstm-ratt-lambda5-soft-seed0"),
        ("all --only ratt-soft", 8 + 5, "flickr30k-paper-lstm-ratt-authors-lambda5-soft-seed0"),
    ],
)
def test_each_target_plans_its_runs(words, count, one):
    names = planned(*words.split())
    assert len(names) == count and one in names


def test_a_dry_run_says_what_each_run_is_and_what_all_will_cost(tmp_path, monkeypatch):
    monkeypatch.setenv("RATT_CACHE", str(tmp_path))
    done = reproduce("coco", "--dry-run", "--only", "ratt-soft", "--hidden", 32, "--embedding", 16, "--out", tmp_path)
    what = re.findall(r"^\[\d+\] \S+ +(.*)", done.stdout, re.M)
    assert len(set(what)) == 8 and "RATT soft, s_max 1000, for Figure 4" in what, done.stderr
    assert re.search(r"download: 20.\d GB.*\ndisk: .*\ntime: about .* for 8 run", done.stdout)
    assert not list(tmp_path.iterdir())


def test_beyond_finds_its_ten_tasks_in_a_checkout_with_any_name(tmp_path, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    checkout = copy_of_the_checkout(tmp_path / "José's $HOME")
    done = reproduce("beyond", "--only", "ft", "--dry-run", "--stage", "plan", checkout=checkout)
    assert done.stdout.count("runs/coco-paper-lstm-ft-seed0") == 2, done.stderr


@pytest.mark.parametrize(
    "words, cause", [("coco --only replay", "no run"), ("all --only rat", "--only rat"), ("beyond --lr x", "--lr")]
)
def test_a_wrong_flag_stops_a_target_before_anything_trains(words, cause):
    done = reproduce(*words.split())
    assert done.returncode == 1 and cause in done.stderr.splitlines()[-1] and "toy runs" not in done.stderr


@pytest.mark.whole
def test_smoke_matches_what_is_stored_and_trains_its_fingerprints_each_time(tmp_path):
    checkout = copy_of_the_checkout(tmp_path / "checkout")
    done = reproduce("smoke", "--out", tmp_path, checkout=checkout)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("figures match the stored ones") == 2 and "Not compared" not in done.stdout
    assert done.stdout.splitlines()[-1].startswith("The install works") and "RATT does not forget" not in done.stdout
    assert "fingerprints match" in done.stdout
    for page in tmp_path.glob("reports/*/index.html"):
        assert not re.search(r'(src|href)="(?!data:|#)', page.read_text("utf-8"))

    change(checkout / "strategies.py", "self.config.lambda_ * fisher", "0.1 * self.config.lambda_ * fisher")
    again = reproduce("smoke", "--out", tmp_path, checkout=checkout)  # with all its runs finished
    assert again.returncode == 1 and "(ewc, by" in again.stderr.splitlines()[-1]


@pytest.mark.whole
def test_the_other_targets_make_the_rest_of_both_papers_items(tmp_path):
    flags = as_flags(QUICK | dict(dataset="toy", preset="toy", epochs=1, jobs=1, out=tmp_path))
    checkout = checkout_without_fingerprints(tmp_path / "checkout")
    for words in (["scn"], ["flickr30k", "--split", "incremental", "--only", "ft,ratt-soft"]):
        done = reproduce(*words, *flags, checkout=checkout)
        assert done.returncode == 0, done.stderr
    made = {path.name for path in tmp_path.glob("reports/*/*")}
    assert {name.split("_")[0] for name in made} >= {"table1", "fig1", "fig3", "fig5", "fig8", "fig9", "fig11"}
    assert {"table_poster.md", "fig_tag_editing.pdf", "fig_tags_and_features.pdf"} <= made
    for path in tmp_path.glob("reports/*/table*"):
        assert "Not a reproduction" in path.read_text("utf-8")


@pytest.mark.whole
def test_two_workers_under_torchrun_share_the_runs_and_one_report_comes_out(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    flags = as_flags(QUICK | dict(dataset="toy", epochs=1, out=tmp_path))
    done = reproduce("beyond", *flags, launcher=torchrun, checkout=checkout_without_fingerprints(tmp_path / "checkout"))
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"\] (blocks|all) 1/1", done.stderr)) == len(list(tmp_path.glob("*/results.json"))) == 5
    [report] = tmp_path.glob("reports/*/")
    assert len(rows_of(report / "table_overview.csv")) == 1 + 5
    assert (report / "table_relative.md").exists() and (report / "table_task_auto.md").exists()


def test_there_is_a_fingerprint_for_every_strategy_and_decoder():
    configs = [configure(**flags) for flags in fingerprints.RUNS.values()]
    assert {c.strategy for c in configs if c.recipe == "ours"} == STRATEGIES.keys()
    assert {c.strategy for c in configs if c.recipe == "authors"} == set(PAPER_METHODS)
    assert {c.decoder for c in configs} == set(PAPER_DECODERS)


def test_an_nltk_that_cuts_words_otherwise_fails_the_fingerprints(monkeypatch):
    monkeypatch.setattr(fingerprints, "tokenize", lambda caption: caption.lower().split())
    with pytest.raises(UserError, match="install the nltk of requirements.txt"):
        fingerprints.check(INPUTS / "fingerprints.json")


def test_a_lacking_or_broken_loss_is_no_match():
    assert fingerprints.distance({"a": 1.001}, {"a": 1.0}) == pytest.approx(0.001)
    for found, stored in [({"a": 1.0}, {}), ({}, {"a": 1.0}), ({"a": float("nan")}, {"a": 1.0})]:
        assert fingerprints.distance(found, stored) > fingerprints.TOLERANCE


ONE_LINE_CHANGES = [  # the fingerprint that shows it, the file, and the line's old and new text
    ("ewc", "strategies.py", "self.config.lambda_ * fisher", "0.1 * self.config.lambda_ * fisher"),
    ("ewc", "strategies.py", "before[name] + fisher[name]", "fisher[name]"),
    ("lwf", "strategies.py", "return caption + added", "return caption"),
    ("lwf", "strategies.py", "embed[: self.known] = 0", "pass"),
    ("lwf", "strategies.py", "if self.config.temperature != 1:", "if False:"),
    ("ratt, hard masks", "strategies.py", "batch) @ self.price", "batch) @ (0 * self.price)"),
    ("ratt, hard masks", "strategies.py", "attention.grad *= compensation(", "compensation("),
    ("ratt, soft masks", "strategies.py", "torch.maximum(used[kind], masks[kind])", "masks[kind]"),
    ("ratt, soft masks", "strategies.py", "1 - torch.minimum(", "1 - torch.mul("),
    ("ratt, soft masks", "strategies.py", "(s_max - 1 / s_max) * progress", "s_max * progress"),
    ("ratt+", "ratt_plus.py", "alpha=self.config.own_scale", "alpha=1"),
    ("ratt+, rounded", "ratt_plus.py", ".round().clamp(0, 3)", ".round()"),
    ("replay", "replay.py", "captions, self.config.rehearsals)", "captions)"),
    ("authors' ewc", "strategies.py", "running[name] + gradient", "gradient"),
    ("authors' lwf", "strategies.py", "self.counts += ", "self.counts |= "),
    ("authors' ratt", "strategies.py", "step / (last + 1)", "step / last"),
    ("scn-lstm", "models.py", 'if "first_step" in context:', "if False:"),
]


@pytest.mark.whole
@pytest.mark.parametrize("name, file, old, new", ONE_LINE_CHANGES, ids=[change[2] for change in ONE_LINE_CHANGES])
def test_a_changed_line_in_a_method_changes_its_fingerprint(name, file, old, new, tmp_path):
    checkout = copy_of_the_checkout(tmp_path / "changed")
    change(next(checkout.rglob(file)), old, new)
    code = f"import json, {fingerprints.__name__} as f; print(json.dumps(f.measure([{name!r}])))"
    found = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=checkout))[name]
    moved = fingerprints.distance(found, fingerprints.read(INPUTS / "fingerprints.json")[name])
    print(f"moved by {moved:.0e}")
    assert moved > fingerprints.TOLERANCE


@pytest.fixture
def compared(no_report, tmp_path, capsys):
    """Runs RATT on the toy data against stored scores; gives the exit status and the last line."""

    def run(*flags, stored=INPUTS / "scores.json"):
        status = ratt.main(
            ["grid", "--run=--masks soft", "--stored", str(stored), "--out", str(tmp_path), *map(str, flags)]
        )
        out, err = capsys.readouterr()
        return status, (err if status else out).splitlines()[-1]

    return run


def test_the_stored_scores_fail_without_ratts_gradient_masks(compared, monkeypatch):
    monkeypatch.setattr(strategies, "gradient_mask", lambda outputs, inputs: 1 + 0 * outputs.unsqueeze(-1))
    status, line = compared()
    assert status == 1 and "RATT soft: forgetting %" in line


@pytest.mark.whole
def test_a_users_flag_that_prevents_a_comparison_is_named_and_a_changed_default_fails(compared, monkeypatch):
    assert compared("--epochs", 1, "--seed", 3) == (0, "Not compared: 1 run(s). No scores are stored for --epochs 1.")
    monkeypatch.setitem(config.PRESETS["toy"], "batch", 999)
    status, line = compared("--seed", 3)
    assert status == 1 and "--batch 999, where the nearest stored run has --batch 48" in line


@pytest.mark.whole
def test_other_captions_with_the_same_counts_are_no_match(compared, tmp_path, monkeypatch):
    other = shutil.copytree(toy.folder(), tmp_path / "other")
    path = other / "annotations/captions_val2014.json"
    path.write_text(path.read_text().replace("floor", "ground"))
    monkeypatch.setattr(toy, "folder", lambda: other)
    status, line = compared()
    assert status == 1 and "other images or captions" in line
    status, line = compared("--dataset", "toy", "--data", other)
    assert status == 0 and line.endswith(f"No scores are stored for --data {other}.")


def test_a_locked_run_or_an_entry_with_no_figures_fails(compared, tmp_path):
    (held := tmp_path / run_name(configure(masks="soft"))).mkdir()
    with locked(held / "lock"):
        status, line = compared()
    assert status == 1 and "nothing was compared" in line
    stored = read(INPUTS / "scores.json") | {"records": []}
    stored["runs"][0]["figures"] = {}
    (tmp_path / "empty.json").write_text(json.dumps(stored))
    status, line = compared(stored=tmp_path / "empty.json")
    assert status == 1 and "needs figures" in line


def test_a_claim_that_is_stored_as_held_fails_the_check_if_it_is_contradicted(trained):
    folder = trained(masks="soft", s_max=1, epochs=6, lr=0.05)  # masks as flat as these protect nothing
    run = Run(folder)
    stored = {"runs": [stored_scores.stored_run([run], {"BLEU-4": 1})], "held": {}}
    del stored["runs"][0]["figures"]["forgetting %"]
    stored_scores.compare_with_stored([folder], stored, flags=[])
    stored["held"][stored_scores.claims_key(run.config)] = ["RATT does not forget"]
    with pytest.raises(UserError, match="contradicted: RATT does not forget"):
        stored_scores.compare_with_stored([folder], stored, flags=[])


@pytest.fixture(scope="module")
def stored():
    return stored_scores.read_stored(INPUTS / "scores.json")


@pytest.mark.parametrize("flags", ["", "--preset small", "--recipe authors"])
def test_every_run_of_lite_has_stored_scores_under_the_one_rule(flags, stored):
    runs = [run for run in stored["runs"] if run["settings"]["dataset"] == "coco"]
    paths = dict(dataset="coco", data=download_folder("coco"), images=INPUTS / "lite_images.txt")
    joint = {"paper": 30, "lite": 30, "small": 5}  # it ignores --first-epochs, so that is not stored
    whole = [{"first_epochs": joint[run["settings"]["preset"]]} | run["settings"] for run in runs]
    names = {run_name(configure(**settings | paths)) for settings in whole}
    listed = reproduce("lite", *flags.split(), "--dry-run", "--stage", "plan").stdout
    assert listed and set(re.findall(r"runs/(\S+)", listed)) <= names
    for run in runs:
        tolerances = [round(tolerance, 3) for _, tolerance in run["figures"].values()]
        leaks = (run["label"], run["settings"]["preset"]) == ("RATT soft", "small")
        assert tolerances in ([0.025, 0.068], [0.025, 0.068, 14.849], [0.025, 0.068, 2]) or leaks
        assert not leaks or (tolerances[:2] == [0.025, 0.068] and 2 < tolerances[2] < 6)


def test_the_records_give_the_stored_scores_and_claims(stored):
    seeds = [run for run in open_runs([ROOT / "results/small"]) if run.config.strategy == "ewc"]
    [entry] = [run for run in stored["runs"] if run["settings"] == stored_scores.compared_settings(seeds[0])]
    cider = np.mean([run.results["test"]["CIDEr"][-1] for run in seeds])
    assert len(seeds) == 3 and entry["figures"]["CIDEr"][0] == pytest.approx(cider)
    assert "EWC forgets less than FT" in stored["held"]["coco, small, ours"]


@pytest.mark.whole
def test_on_the_toy_data_no_baseline_passes_for_ratt(compared, monkeypatch):
    ewc = configure(strategy="ewc")

    class Impostor(strategies.EWC):
        def __init__(self, config, *others):
            super().__init__(ewc, *others)

    monkeypatch.setitem(STRATEGIES, "ratt", Impostor)
    status, line = compared()
    assert status == 1 and "the results are not the stored ones (RATT soft: " in line


@pytest.mark.whole
def test_fresh_sets_a_targets_runs_aside_once_though_its_grids_share_them(tmp_path):
    checkout = checkout_without_fingerprints(tmp_path / "checkout")
    flags = as_flags(QUICK | dict(dataset="toy", preset="toy", epochs=1, jobs=1, only="joint", out=tmp_path / "runs"))
    for more in ([], ["--fresh"]):
        done = reproduce("all", *flags, *more, checkout=checkout)
        assert done.returncode == 0, done.stderr
        assert done.stderr.count("all 1/1") == 1 and done.stderr.count("is finished") == 2
    assert [path.suffix for path in sorted(tmp_path.glob("runs/toy-*"))] == ["", ".old1"]


def test_a_clone_that_asks_for_crlf_still_gets_a_script_that_bash_runs(tmp_path):
    for name in (".gitattributes", "reproduce.sh"):
        shutil.copy(ROOT / name, tmp_path)
    git = ["git", "-C", tmp_path, "-c", "core.autocrlf=true"]
    for words in (["init"], ["add", "."], ["checkout-index", "--all", "--prefix=clone/"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    assert b"\r" not in (tmp_path / "clone/reproduce.sh").read_bytes()
