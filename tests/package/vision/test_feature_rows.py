"""Features of several rows: from files and encoders, to a decoder that reads them and to those that do not."""

import tracemalloc

import numpy as np
import pytest
import torch
from helpers import QUICK, noise, outcome, read, seeded_weights, toy_rows, write_table
from torch import nn
from torchvision.models import resnet18

import ratt
from base import UserError
from data import Image
from ratt_captioning.settings import configure
from ratt_captioning.vision import feature_files, features
from ratt_captioning.vision.feature_files import read_npy_folder, read_npz, save_npz

CPU = torch.device("cpu")
IDS = [f"{number}.jpg" for number in range(24)]
ROWS = np.random.default_rng(0).normal(size=(24, 3, 5)).astype("f2")
IMAGES = [Image(name, name) for name in IDS]


@pytest.fixture
def attending(registries):
    """A decoder that reads rows. Returns the features that it has been given."""
    given = []

    class Attending(ratt.Network):
        method = ratt.Method("attending", "Attending", reads=("rows",))

        def __init__(self, config, feature_width, rows):
            super().__init__()
            self.places = nn.Parameter(torch.randn(rows, config.hidden))
            self.see = nn.Linear(feature_width, config.hidden)
            self.ask = nn.Linear(config.embedding, config.hidden)

        def forward(self, words, features):
            given.append(features)
            seen = self.see(features) + self.places
            return self.ask(words) + nn.functional.scaled_dot_product_attention(self.ask(words), seen, seen)

    return given


@pytest.fixture
def flags(tmp_path):
    rows = [(name, f"photo {number % 3} here", "ab"[number % 2]) for number, name in enumerate(IDS)]
    np.savez(tmp_path / "rows.npz", ids=IDS, features=ROWS)
    return QUICK | dict(data=str(write_table(tmp_path / "t.csv", rows)), features=str(tmp_path / "rows.npz"))


@pytest.mark.parametrize("kind", ["plain", "compressed", "transposed", "big-endian", "ours", "folder"])
def test_each_kind_of_file_gives_the_rows_and_their_mean(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_files, "_MAX_SIZE", 80)  # five features at a time
    path = tmp_path / "f.npz"
    if kind == "folder":
        for name, rows in zip(IDS, ROWS, strict=True):
            np.save(tmp_path / f"{name}.npy", rows)
    elif kind == "ours":
        save_npz(path, IDS, iter(ROWS), "")
        assert np.array_equal(np.load(path)["features"], ROWS)
    else:
        stored = {"transposed": np.asfortranarray(ROWS), "big-endian": ROWS.astype(">f8")}.get(kind, ROWS)
        (np.savez_compressed if kind == "compressed" else np.savez)(path, ids=IDS, features=stored)
    found = read_npy_folder(tmp_path, IMAGES, True) if kind == "folder" else read_npz(path, True)
    assert (
        found.seen([Image(name, "") for name in IDS[::-1]], CPU)[[0, 20]].contiguous().tolist()
        == ROWS[[23, 3]].tolist()
    )
    np.testing.assert_allclose(found.of(IMAGES), ROWS.astype(float).mean(1), atol=1e-6)


def test_rows_are_never_all_in_memory(tmp_path):
    ids = list(map(str, range(2000)))
    save_npz(tmp_path / "f.npz", ids, (np.full((64, 576), number, "f2") for number in range(2000)), "")  # 147 MB
    tracemalloc.start()
    try:
        seen = read_npz(tmp_path / "f.npz", keeps_rows=True).seen([Image(name, "") for name in ids], CPU)
        assert seen[[1999, 5]].contiguous()[:, 63, 575].tolist() == [1999, 5]
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_another_decoder_gets_their_mean_and_says_so(flags, tmp_path, capsys):
    ratt.fit(tmp_path / "rows", **flags)
    assert "has up to 3 rows an image, and this decoder reads their mean" in capsys.readouterr().err
    np.savez(flags["features"], ids=IDS, features=ROWS.astype("f4").mean(1))
    ratt.fit(tmp_path / "means", **flags)
    assert outcome(tmp_path / "rows") == outcome(tmp_path / "means")
    run = ratt.load(tmp_path / "means")
    assert run.caption(ROWS[:3]) == run.caption(ROWS[:3].astype("f4").mean(1))


@pytest.mark.parametrize("strategy", ["ratt+", "replay"])
def test_a_network_that_asks_gets_the_rows_and_the_lookup_their_mean(strategy, attending, flags, tmp_path):
    results = ratt.fit(tmp_path / "run", **flags, decoder="attending", centre="none", strategy=strategy)
    given = {feature.numpy().astype("f2").tobytes() for batch in attending for feature in batch}
    assert {feature.tobytes() for feature in ROWS} <= given
    assert results["rivals"]["the lookup"] == ratt.fit(tmp_path / "lstm", **flags)["rivals"]["the lookup"]

    run = ratt.load(tmp_path / "run", precision="fp32")
    stored = read(tmp_path / "run/captions/b/a.json")
    found = run.caption(ROWS[[IDS.index(entry["image_id"]) for entry in stored]], task="a")
    assert [row["caption"] for row in found] == [entry["caption"] for entry in stored]
    with pytest.raises(UserError, match=r"reads 3 row\(s\) of each image, and these features have 1"):
        run.caption(ROWS.mean(1))


def test_other_rows_with_the_same_mean_are_other_data(attending, flags, tmp_path):
    ratt.fit(tmp_path / "run", **flags, decoder="attending")
    np.savez(flags["features"], ids=IDS, features=ROWS[:, ::-1])
    with pytest.raises(UserError, match="features"):
        ratt.fit(tmp_path / "run", **flags, decoder="attending")


def test_rows_of_unequal_number_are_refused_only_where_they_are_read(tmp_path):
    np.save(tmp_path / "0.npy", ROWS[0])
    np.save(tmp_path / "1.npy", ROWS[1, :2])
    assert read_npy_folder(tmp_path, IMAGES[:2]).shape == (5,)
    with pytest.raises(UserError, match=r"1.npy has 2 row\(s\), and the features before it 3"):
        read_npy_folder(tmp_path, IMAGES[:2], keeps_rows=True)


def test_a_features_size_is_limited_only_where_its_rows_are_read(tmp_path):
    np.save(tmp_path / "0.npy", np.ones((1200, 4096), "f2"))
    assert read_npy_folder(tmp_path, IMAGES[:1]).matrix.tolist() == [[1] * 4096]
    with pytest.raises(UserError, match="a feature has 4,915,200 numbers"):
        read_npy_folder(tmp_path, IMAGES[:1], keeps_rows=True)


@pytest.mark.parametrize(
    "shape, message", [((24, 2, 2, 5), "or several"), ((23, 3, 5), "24 ids"), ((24, 0, 5), "or several")]
)
def test_other_shapes_are_refused(shape, message, tmp_path):
    np.savez(tmp_path / "f.npz", ids=IDS, features=np.ones(shape))
    with pytest.raises(UserError, match=message):
        read_npz(tmp_path / "f.npz")


def test_a_resnets_rows_are_its_map_and_are_cached_apart(attending, tmp_path):
    seeded_weights(tmp_path / "w.safetensors", resnet18)
    noise(0).save(tmp_path / "x.png")
    images = [Image(0, str(tmp_path / "x.png"))]
    flags = dict(encoder=str(tmp_path / "w.safetensors"), precision="fp32")
    pooled = features.load(configure(**flags), images, CPU)
    rows = features.load(configure(**flags, decoder="attending"), images, CPU, keeps_rows=True)
    assert rows.shape == (49, 512)
    np.testing.assert_allclose(rows.matrix, pooled.matrix, rtol=2e-3)


def test_a_vision_transformers_rows_are_its_tokens_also_for_a_run_on_their_mean(attending, tmp_path):
    import transformers

    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=16, patch_size=8)).save_pretrained(tmp_path / "m")
    transformers.ViTImageProcessor(size=dict(height=16, width=16)).save_pretrained(tmp_path / "m")
    table = str(write_table(tmp_path / "t.csv", toy_rows(["blocks"], 10)))
    made = ["features", "--data", table, "--encoder", str(tmp_path / "m"), "--precision", "fp32"]
    assert ratt.main([*made, "--decoder", "attending", "--out", str(tmp_path / "f.npz")]) == 0
    stored = np.load(tmp_path / "f.npz")
    assert stored["features"].shape == (10, 5, 8)
    ratt.fit(tmp_path / "run", **QUICK, data=table, features=str(tmp_path / "f.npz"))
    run = ratt.load(tmp_path / "run")
    from_photos, from_rows = run.caption(stored["ids"].tolist()), run.caption(stored["features"])
    assert [row["tags"] for row in from_photos] == [row["tags"] for row in from_rows]
    more = str(write_table(tmp_path / "more.csv", toy_rows(["signs"], 10)))
    with pytest.raises(UserError, match="gave rows or its pooled output"):
        ratt.fit(tmp_path / "on", from_=str(tmp_path / "run"), data=more)
