"""Encoders as they come from the hub or a folder: each gives its right features, or is refused in one true line."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from helpers import ROOT, extract, noise, seeded_weights, toy_rows, write_table
from PIL import Image as PIL
from safetensors.torch import load_file, save_file

import fast
import ratt
from base import UserError
from data import Image
from ratt_captioning.settings import configure
from ratt_captioning.vision import encoders, photos, video
from ratt_captioning.vision.features import make_encoder

CPU = torch.device("cpu")
SMALL = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
VISION, TEXT = SMALL | dict(image_size=32, patch_size=8), SMALL | dict(vocab_size=50)


@pytest.fixture
def encode(tmp_path):
    noise(0, (300, 260)).save(tmp_path / "x.png")

    def feature(folder=tmp_path / "model", **flags):
        encoder = make_encoder(str(folder), configure(**{"precision": "fp32"} | flags), CPU)
        return extract(encoder, [Image(0, str(tmp_path / "x.png"))], False).matrix[0].astype(float)

    return feature


@pytest.fixture
def resnet(tmp_path):
    """A folder with a seeded ResNet-18 whose batch normalisations do something."""
    from torchvision import models

    def make():
        network = models.resnet18()
        network(torch.randn(4, 3, 64, 64))  # in training mode, so that the statistics move
        return network

    (tmp_path / "model").mkdir()
    return seeded_weights(tmp_path / "model/model.safetensors", make)


def test_a_timm_checkpoints_own_mean_is_followed_and_a_stored_run_keeps_imagenets(resnet, encode, tmp_path):
    pixels = photos.centre(PIL.open(tmp_path / "x.png"), 256, 224)[None].copy()
    expected = {
        name: resnet(encoders.normalised(pixels, statistics, CPU))[0].detach().numpy()
        for name, statistics in dict(imagenet=encoders.IMAGENET, half=([0.5] * 3, [0.5] * 3)).items()
    }
    np.testing.assert_allclose(encode(), expected["imagenet"], rtol=2e-3, atol=1e-3)
    described = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    (tmp_path / "model/config.json").write_text(json.dumps(described))
    np.testing.assert_allclose(encode(), expected["half"], rtol=2e-3, atol=1e-3)
    np.testing.assert_allclose(encode(tokens=2), expected["imagenet"], rtol=2e-3, atol=1e-3)
    (tmp_path / "model/config.json").write_text(json.dumps(described | {"architecture": "resnetblur18"}))
    with pytest.raises(UserError, match="resnetblur18 in a form that torchvision does not compute"):
        encode()


def test_bf16_features_are_close_and_never_mix_with_fp32_ones_in_the_cache(resnet, encode, monkeypatch):
    monkeypatch.setattr(fast, "has_bf16", lambda device: True)
    quick, exact, stored_runs = encode(precision="auto"), encode(), encode(precision="auto", tokens=2)
    assert np.array_equal(exact, stored_runs) and not np.array_equal(exact, quick)
    assert quick @ exact / np.linalg.norm(quick) / np.linalg.norm(exact) > 0.999


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def saved(transformers, model, folder, processor=None, **options):
    """Returns the pixels that the model's own processor makes of the photo."""
    processor = processor or transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    model.eval().save_pretrained(folder / "model", **options)
    processor.save_pretrained(folder / "model")
    pictures = getattr(processor, "image_processor", processor)
    return pictures(PIL.open(folder / "x.png"), return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize("kind", ["clip", "blip", "siglip", "sharded"])
def test_whole_and_sharded_checkpoints_give_their_vision_models_features(kind, transformers, encode, tmp_path):
    T, both, processor, options = transformers, dict(vision_config=VISION, text_config=TEXT), None, {}
    model = {
        "clip": lambda: T.CLIPModel(T.CLIPConfig(**both)),
        "blip": lambda: T.BlipForConditionalGeneration(T.BlipConfig(**both)),
        "siglip": lambda: T.SiglipModel(T.SiglipConfig(**both)),
        "sharded": lambda: T.ViTModel(T.ViTConfig(**VISION)),
    }[kind]()
    if kind == "clip":  # transformers 5 saves this as processor_config.json
        pictures = T.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
        words = T.CLIPTokenizer(vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[])
        processor = T.CLIPProcessor(image_processor=pictures, tokenizer=words)
    if kind == "sharded":
        options["max_shard_size"] = "5KB"
    pixels = saved(T, model, tmp_path, processor, **options)
    assert (tmp_path / "model/model.safetensors").exists() == (kind != "sharded")
    expected = getattr(model, "vision_model", model)(pixel_values=pixels).pooler_output[0]
    np.testing.assert_allclose(encode(), expected.detach(), rtol=2e-3, atol=1e-4)


def test_a_model_with_no_class_token_gives_its_mean_and_a_stored_run_its_first_patch(transformers, encode, tmp_path):
    model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION, vision_use_head=False))
    tokens = model(pixel_values=saved(transformers, model, tmp_path)).last_hidden_state[0].detach()
    np.testing.assert_allclose(encode(tokens=2), tokens[0], rtol=2e-3, atol=1e-4)
    np.testing.assert_allclose(encode(), tokens.mean(0), rtol=2e-3, atol=1e-4)


def test_a_model_that_masks_at_random_or_needs_more_than_pixels_is_refused(transformers, encode, tmp_path):
    T = transformers
    saved(T, T.ViTMAEModel(T.ViTMAEConfig(**VISION)), tmp_path)
    with pytest.raises(UserError, match="other features each time"):
        encode()
    config = T.Siglip2Config(vision_config=SMALL | dict(patch_size=8, num_patches=16), text_config=TEXT)
    saved(T, T.Siglip2Model(config), tmp_path, T.Siglip2ImageProcessor(patch_size=8, max_num_patches=16))
    with pytest.raises(UserError, match="no feature from a photo's pixels alone"):
        encode()


def test_a_missing_file_is_named(transformers, encode, tmp_path):
    saved(transformers, transformers.ViTModel(transformers.ViTConfig(**VISION)), tmp_path)
    (tmp_path / "model/preprocessor_config.json").unlink()
    with pytest.raises(UserError, match="has no preprocessor_config.json"):
        encode()


@pytest.mark.parametrize(
    "error, offline, cause",
    [
        ("GatedRepoError", False, "it is gated"),
        ("RepositoryNotFoundError", False, "no such public model"),
        ("LocalEntryNotFoundError", True, "HF_HUB_OFFLINE is set"),
        ("LocalEntryNotFoundError", False, "check the network"),
    ],
)
def test_each_refusal_of_the_hub_has_its_own_cause(error, offline, cause, encode, monkeypatch):
    def refuse(*_, **__):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)  # without the HTTP response that its constructor wants

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(UserError, match=cause):
        encode("nobody/nothing")


def test_a_photo_with_a_tag_of_the_wrong_type_is_still_turned_upright(tmp_path):
    def entry(tag, kind, count, value):
        return tag.to_bytes(2) + kind.to_bytes(2) + count.to_bytes(4) + value

    turned, text_for_a_number = entry(0x0112, 3, 1, b"\0\6\0\0"), entry(0x011A, 2, 4, b"abc\0")
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\2" + turned + text_for_a_number + bytes(4)
    noise(0).transpose(PIL.Transpose.ROTATE_90).save(tmp_path / "x.png", exif=exif)
    assert photos.read_photo(str(tmp_path / "x.png")).tobytes() == noise(0).tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["png", "tiff"])
def test_each_orientation_is_turned_as_pillow_turns_it(orientation, kind, tmp_path):
    from PIL import ImageOps

    exif = PIL.Exif()
    exif[0x0112] = orientation
    noise(0).save(path := str(tmp_path / f"x.{kind}"), exif=exif)
    assert photos.read_photo(path).tobytes() == ImageOps.exif_transpose(PIL.open(path)).tobytes()


def test_heic_is_read_with_pillow_heif_and_that_is_named_without_it(tmp_path, monkeypatch):
    (tmp_path / "named.jpg").write_bytes(b"\0\0\0\x18ftypheic" + bytes(99))
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="pip install pillow-heif"):
        patch.setattr(photos, "find_spec", lambda name: None)
        photos.read_photo(str(tmp_path / "named.jpg"))
    pytest.importorskip("pillow_heif").from_pillow(PIL.new("RGB", (64, 64), "red")).save(tmp_path / "x.HEIC")
    assert photos.read_photo(str(tmp_path / "x.HEIC")).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4)


def test_pillows_pixel_limit_is_the_callers_again_after_a_photo_is_read(tmp_path):
    noise(0).save(tmp_path / "x.png")
    code = f"""from PIL import Image
Image.MAX_IMAGE_PIXELS = 9
from ratt_captioning.vision import photos
photos.read_photo({str(tmp_path / "x.png")!r})
assert Image.MAX_IMAGE_PIXELS == 9"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_a_transformers_model_computes_in_bf16_where_a_resnet_would(transformers, encode, tmp_path, monkeypatch):
    saved(transformers, transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION)), tmp_path)
    monkeypatch.setattr(fast, "has_bf16", lambda device: True)
    quick, exact, stored_runs = encode(precision="auto"), encode(), encode(precision="auto", tokens=3)
    assert np.array_equal(exact, stored_runs) and not np.array_equal(exact, quick)
    assert quick @ exact / np.linalg.norm(quick) / np.linalg.norm(exact) > 0.999


def test_a_table_alone_says_the_downloads_size_and_trains_on_the_default_encoder(
    transformers, encode, tmp_path, monkeypatch, capsys
):
    saved(transformers, transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION)), tmp_path)
    fetched = []

    def hub(model, local_files_only=False, dry_run=False, **_):
        if dry_run:
            return [SimpleNamespace(file_size=813_000_000, will_download=True)]
        if local_files_only and not fetched:
            raise FileNotFoundError
        fetched.append((model, capsys.readouterr().err))
        return tmp_path / "model"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub)
    table = write_table(tmp_path / "captions.csv", toy_rows(["blocks", "curves"], 10))
    assert ratt.main(["--data", str(table), "--out", str(tmp_path / "run"), "--epochs", "1"]) == 0
    assert fetched[0][0] == "google/siglip-base-patch16-224" and "813 MB" in fetched[0][1]
    assert ratt.load(tmp_path / "run").caption(tmp_path / "x.png")[0]["task"] in ("blocks", "curves")


@pytest.mark.parametrize("lacking", ["preprocessor_config.json", "config.json", "model-00002-*"])
def test_a_partly_cached_model_is_completed(lacking, transformers, encode, tmp_path, monkeypatch):
    model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION))
    saved(transformers, model, tmp_path, max_shard_size="5KB")
    cached = shutil.copytree(tmp_path / "model", tmp_path / "cached", ignore=shutil.ignore_patterns(lacking))

    def hub(model, local_files_only=False, dry_run=False, **_):
        if dry_run:
            return [SimpleNamespace(file_size=1, will_download=True)]
        return cached if local_files_only else shutil.copytree(tmp_path / "model", cached, dirs_exist_ok=True)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub)
    assert np.array_equal(encode("somebody/model"), encode())


def test_resnet_weights_without_their_batch_counters_give_the_same_features(resnet, encode, tmp_path):
    whole = encode()
    weights = {name: w for name, w in resnet.state_dict().items() if "num_batches" not in name}
    save_file(weights, tmp_path / "older.safetensors")
    assert np.array_equal(encode(tmp_path / "older.safetensors"), whole)


def test_a_checkpoint_with_pickled_weights_alone_is_loaded_but_no_code_in_it(transformers, encode, tmp_path):
    model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION))
    saved(transformers, model, tmp_path)
    expected = encode()
    weights = load_file(tmp_path / "model/model.safetensors")
    torch.save(weights, tmp_path / "model/pytorch_model.bin")
    (tmp_path / "model/model.safetensors").unlink()
    assert np.array_equal(encode(), expected)
    torch.save(weights | {"object": SimpleNamespace()}, tmp_path / "model/pytorch_model.bin")
    with pytest.raises(UserError, match="cannot load"):
        encode()


def test_a_clip_whose_title_is_not_utf_8_is_read(tmp_path):
    av = pytest.importorskip("av")
    with av.open(tmp_path / "clip.avi", "w") as container:
        container.metadata["title"] = "cafe"
        stream = container.add_stream("mpeg4", rate=5, width=32, height=32)
        for frame in (av.VideoFrame.from_image(noise(0, (32, 32))), None):
            container.mux(stream.encode(frame))
    (tmp_path / "clip.avi").write_bytes((tmp_path / "clip.avi").read_bytes().replace(b"cafe", b"caf\xe9"))
    with video._opened(str(tmp_path / "clip.avi")) as container:
        assert len(list(container.decode(video=0))) == 1
