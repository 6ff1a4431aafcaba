"""The presets, λ and the flags."""

import itertools

import pytest
from helpers import ROOT

import config
import ratt
from ratt_captioning.settings import configure, differences
from ratt_captioning.storage.folder import run_name


def test_presets_and_flags():
    coco, flickr = configure(dataset="coco"), configure(dataset="flickr30k")
    assert (coco.lr, coco.batch, coco.first_epochs, coco.epochs, coco.max_words, coco.s_max, coco.lambda_) == (
        4e-4,
        128,
        30,
        20,
        26,
        400,
        5000,
    )
    assert (
        flickr.lr,
        flickr.batch,
        flickr.first_epochs,
        flickr.epochs,
        flickr.max_words,
        flickr.s_max,
        flickr.lambda_,
    ) == (1e-4, 32, 70, 50, 40, 2000, 5)
    assert configure(dataset="coco", epochs=3).first_epochs == 3
    assert (
        run_name(configure(lambda_=1))
        == run_name(configure(lambda_=1.0, device="cpu"))
        != run_name(configure(lambda_=2))
    )


@pytest.mark.parametrize(
    "flags, centre",
    [
        (dict(preset="small"), "task"),
        (dict(preset="few", features="f.npz"), "task"),
        (dict(preset="small", encoder="boxes"), "none"),
        (dict(preset="few", encoder="pixels"), "none"),
        (dict(preset="small", recipe="authors"), "none"),
        *((dict(preset=name), "none") for name in ("paper", "lite", "scn")),
    ],
)
def test_only_our_presets_centre_and_only_the_features_of_photos(flags, centre):
    assert configure(dataset="coco", **flags).centre == centre


@pytest.mark.parametrize(
    "flags",
    ["--recipe authors --strategy joint", "--recipe authors --masks hard", "--recipe authors --decoder scn-lstm",
     "--strategy nope", "--epochs 0", "--lambda -1", "--lambda nan", "--batch x", "--dataset table", "--data .",
     "--nope", "--dataset coco --data nowhere", "--dataset coco", "--encoder a --features b",
     "--features nowhere.npz --dataset toy",
     "report nowhere --out x", "caption nowhere x.jpg", "split --tasks nowhere.json", "--own imag",
     "--beam 10000000000000", "--hidden 99999", "--max-words 9999", "--budget 99", "--order blocks,curves",
     "grid --run '--lambda", "grid --run= --only nope", "grid --run= --shared --data .", "grid --run= --jobs -1"],
)  # fmt: skip
def test_bad_input_gives_one_line_and_leaves_nothing(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert ratt.main(flags.split()) == 1
    out, err = capsys.readouterr()
    [line] = [line for line in err.splitlines() if not line.startswith("Training on the toy")]
    assert line.startswith("error: ") and not out and not list(tmp_path.iterdir())


def test_lite_is_the_papers_schedule_on_the_listed_images():
    assert differences(configure(dataset="coco", preset="lite"), configure(dataset="coco")) == {
        "preset": ("lite", "paper"),
        "batch": (29, 128),
    }
    assert len(set((ROOT / "inputs/lite_images.txt").read_text().split())) == 29_937


def test_each_lambda_is_the_one_in_the_manuals_table():
    page = (ROOT / "docs/method.md").read_text("utf-8")
    rows = [line.split("|")[1:-1] for line in page.split("| λ of EWC")[1].split("\n\n")[0].splitlines()[2:]]
    for preset, dataset in itertools.product(["paper", "lite", "small", "few", "scn", "toy"], config.SPLITS):
        fits = (row for row in rows if f"`{preset}`" in row[0] and row[1].strip("` ") in (dataset, "any"))
        stated = [float(value.strip("* ").replace(",", "")) for value in next(fits, rows[-1])[2:]]
        flags = dict(preset=preset, dataset=dataset, data="d")
        assert [configure(**flags, strategy=name).lambda_ for name in ("ewc", "lwf", "ratt")] == stated, flags


def test_a_dry_run_prints_the_settings_and_flags_with_no_effect_are_named(capsys):
    assert ratt.main(["--dataset", "flickr30k", "--strategy", "lwf", "--s-max", "9", "--dry-run"]) == 0
    out, err = capsys.readouterr()
    assert "--lambda 2.0" in out.splitlines() and "--s-max" not in out
    assert err == "warning: --s-max has no effect with --strategy lwf\n"
    assert ratt.main(["grid", "--strategy", "ft", "--run", "--lambda 1", "--only", "nope"]) == 1
    assert "--lambda has no effect with --strategy ft" in capsys.readouterr().err


def test_a_file_is_a_table_with_defaults_of_its_own_and_flags_still_win():
    def chosen(**flags):
        config = configure(data=__file__, **flags)
        return config.dataset, config.preset, config.strategy, config.encoder

    assert chosen() == ("table", "own", "ratt+", "google/siglip-base-patch16-224")
    assert chosen(preset="few", strategy="ft", encoder="pixels") == ("table", "few", "ft", "pixels")
    assert (chosen(masks="soft")[2], chosen(recipe="authors")[2]) == ("ratt+", "ratt")


def test_help_gives_a_tables_defaults_and_a_flag_of_another_strategy_is_named(capsys):
    with pytest.raises(SystemExit):
        ratt.main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "[ratt; for a table ratt+]" in text and "[paper; for a table own]" in text
    assert "--tokens" not in text and "--photo-rules" not in text
    assert ratt.main(["--data", __file__, "--lambda", "3", "--dry-run"]) == 0
    assert "--lambda has no effect with --strategy ratt+" in capsys.readouterr().err


def test_only_the_papers_presets_may_write_unk():
    assert [name for name in config.PRESETS if configure(preset=name).unk] == ["paper", "scn", "lite"]
