"""Photos as they really come, the cache, feature files, and video."""

import json
import os
import shutil
import struct
import zlib

import cv2
import numpy as np
import pytest
import torch
from helpers import QUICK, as_flags, command, extract, noise, outcome, read, seeded_weights, toy_rows, write_table
from PIL import Image as PIL
from PIL import ImageCms

import data
import fast
import ratt
from base import UserError
from data import Image
from ratt_captioning.datasets import toy
from ratt_captioning.settings import configure
from ratt_captioning.vision import encoders, features
from ratt_captioning.vision.feature_files import read_npy_folder
from ratt_captioning.vision.features import make_encoder
from ratt_captioning.vision.photos import centre, read_photo

CPU = torch.device("cpu")


class Counting(encoders.Encoder):
    def __init__(self, die_after=None):
        super().__init__("pixels", CPU)
        self.encoded, self.die_after = 0, die_after

    def encode(self, inputs):
        if self.encoded == self.die_after:
            raise KeyboardInterrupt
        self.encoded += len(inputs)
        return super().encode(inputs)


@pytest.fixture
def photos(tmp_path):
    for i in range(20):
        noise(i).save(tmp_path / f"{i}.jpg")
    return [Image(i, str(tmp_path / f"{i}.jpg")) for i in range(20)]


GREY = PIL.new("L", (4, 4), 100)
SHOWN = {
    "png named jpg": (PIL.new("RGB", (4, 4), (9, 80, 200)), "PNG", {}, (9, 80, 200)),
    "greyscale": (GREY, "JPEG", {}, (100, 100, 100)),
    "16-bit grey": (PIL.new("I;16", (4, 4), 100 * 257), "PNG", {}, (100, 100, 100)),
    "palette": (PIL.new("RGB", (4, 4), (255, 0, 0)).convert("P"), "GIF", {}, (255, 0, 0)),
    "transparent palette": (PIL.new("P", (4, 4), 0), "PNG", {"transparency": 0}, (255, 255, 255)),
    "rgba": (PIL.new("RGBA", (4, 4), (0, 0, 255, 128)), "PNG", {}, (127, 127, 255)),
    "cmyk": (PIL.new("CMYK", (4, 4), (255, 0, 0, 0)), "JPEG", {}, (0, 255, 255)),
    "grey with an rgb profile": (
        GREY,
        "JPEG",
        {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()},
        (100, 100, 100),
    ),
    "broken profile": (GREY.convert("RGB"), "JPEG", {"icc_profile": b"0123456789abcdefRGB junk"}, (100, 100, 100)),
}


@pytest.mark.parametrize("photo, kind, options, colour", SHOWN.values(), ids=SHOWN)
def test_a_photo_is_read_as_a_viewer_shows_it(tmp_path, photo, kind, options, colour):
    photo.save(tmp_path / "x.jpg", kind, **options)
    assert read_photo(str(tmp_path / "x.jpg")).getpixel((1, 1)) == pytest.approx(colour, abs=2)


def test_a_colour_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    PIL.new("RGB", (4, 4), (255, 0, 0)).save(tmp_path / "x.png", icc_profile=swapped)
    assert read_photo(str(tmp_path / "x.png")).getpixel((1, 1)) == pytest.approx((0, 255, 0), abs=2)


def test_a_photo_taken_sideways_is_read_upright(tmp_path):
    exif = PIL.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    noise(0).transpose(PIL.Transpose.ROTATE_90).save(tmp_path / "x.png", exif=exif)
    assert read_photo(str(tmp_path / "x.png")).tobytes() == noise(0).tobytes()


def test_features_are_made_once_and_again_for_a_changed_photo(photos):
    encoder = Counting()
    first = extract(encoder, photos, False).of(photos)
    assert np.array_equal(extract(encoder, photos[::-1], False).of(photos), first) and encoder.encoded == 20
    before = os.stat(photos[3].path)
    noise(4).save(photos[3].path)
    os.utime(photos[3].path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert np.array_equal(extract(encoder, photos, False).of(photos)[3], first[4]) and encoder.encoded == 21


def test_an_interrupted_extraction_goes_on_where_it_stopped(photos, monkeypatch):
    monkeypatch.setattr(features, "SHARD", 8)
    with pytest.raises(KeyboardInterrupt):
        extract(Counting(die_after=16), photos, False)
    encoder = Counting()
    assert len(extract(encoder, photos, False).places) == 20 and encoder.encoded == 4


@pytest.mark.parametrize("size, cause", [(900, "truncated"), (0, "empty file"), (None, "No such file")])
def test_bad_photos_are_counted_and_named_and_can_be_skipped(photos, size, cause, capsys):
    for photo in photos[5:7]:
        os.remove(photo.path) if size is None else os.truncate(photo.path, size)
    encoder = Counting()
    with pytest.raises(UserError, match=f"2 of 20 images .*5.jpg: .*{cause}.*--skip-missing"):
        extract(encoder, photos, False)
    assert encoder.encoded == (18 if size else 0)  # what a header shows is refused before any work
    assert set(extract(encoder, photos, True).places) == {str(i) for i in range(20)} - {"5", "6"}
    assert encoder.encoded == 18 and "2 of 20" in capsys.readouterr().err


def test_a_photo_over_the_limit_is_refused_from_its_header(photos):
    noise(0).save(photos[-1].path, "PNG")
    with open(photos[-1].path, "r+b") as file:
        header = b"IHDR" + struct.pack(">II5B", 20_000, 20_000, 8, 2, 0, 0, 0)
        file.seek(12)
        file.write(header + struct.pack(">I", zlib.crc32(header)))
    with pytest.raises(UserError, match="20000×20000 pixels are over the limit"):
        extract(Counting(die_after=0), photos, False)


def test_resnet_features_equal_torchvisions_and_follow_the_weights(tmp_path):
    from torchvision import models

    noise(0, (341, 500)).save(tmp_path / "x.png")
    images, path = [Image(0, str(tmp_path / "x.png"))], tmp_path / "w.safetensors"
    prepared = models.ResNet18_Weights.IMAGENET1K_V1.transforms()(PIL.open(images[0].path))
    for seed in range(2):
        expected = seeded_weights(path, models.resnet18, seed)(prepared[None]).detach().numpy()
        found = extract(encoders.ResNet(str(path), CPU), images, False).matrix
        np.testing.assert_allclose(found, expected, rtol=0.01, atol=0.01)


def test_no_network_for_the_encoder_gives_the_way_out(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = command("features", "--encoder", "timm/resnet18.a1_in1k", "--out", tmp_path / "f.npz", env=offline)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and ".safetensors file" in line


def test_a_feature_file_trains_like_the_photos_and_remembers_its_encoder(trained, tmp_path):
    assert ratt.main(["features", "--out", str(tmp_path / "f.npz")]) == 0
    folder = trained(dataset="toy", features=tmp_path / "f.npz")
    assert outcome(folder) == outcome(trained())
    assert ratt.main(["caption", str(folder), str(toy.folder() / "test2014")]) == 0


@pytest.mark.parametrize(
    "arrays, message",
    [
        (dict(ids=["1", "2"], features=[[0.0, 1], [1, np.nan]]), "NaN or infinity .the first: id 2"),
        (dict(ids=[1, 2], features=np.array([[-np.inf, 1], [1, 1]], "f2")), "NaN or infinity .the first: id 1"),
        (dict(ids=["1", "2"], features=[[0.0], [1e20]]), "beyond ±1e.09"),
        (dict(ids=["1", "2"], features=np.zeros((2, 100_352), "f2")), "the limit is 32,768"),
        (dict(ids=[[1], [1]], features=[[0.0], [1]]), "twice"),
        (dict(ids=["1", "1"], features=[[0.0], [1]]), "twice"),
        (dict(ids=["1", "2"], features=[[0.0]]), "or several, for each"),
        (dict(ids=["1"], features=[[0.0]]), "1 of 2 images .*id 2: no feature"),
        (dict(ids=["1", "2"]), "arrays ids and features"),
        (dict(ids=["1"], features=[[0.0]], format=2), "has format 2"),
    ],
)
def test_a_bad_feature_file_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "f.npz", **arrays)
    with pytest.raises(UserError, match=message):
        features.load(configure(dataset="coco", features=tmp_path / "f.npz"), [Image(1, ""), Image(2, "")], CPU)


@pytest.fixture
def msvd(tmp_path):
    root = tmp_path / "msvd"
    (root / "YouTubeClips").mkdir(parents=True)
    (root / "youtube_video_to_id_mapping.txt").write_text("".join(f"clip_{i} vid{i}\n" for i in range(3)))
    for i, part in enumerate(["train", "val", "test"]):
        (root / f"sents_{part}_lc_nopunc.txt").write_text(f"vid{i}\ta man is cooking\n" * 6)
    return root


def test_per_clip_feature_files_are_averaged_over_time(msvd, tmp_path):
    (msvd / "features").mkdir()
    for i, name in enumerate(["clip_0.avi.npy", "clip_1.npy", "clip_2.npy"]):
        np.save(msvd / "features" / name, [[0, i], [4, i]])
    found = features.load(configure(dataset="msvd", data=msvd), [Image(i, f"clip_{i}.avi") for i in range(3)], CPU)
    assert found.matrix.tolist() == [[2, 0], [2, 1], [2, 2]]
    assert ratt.main(as_flags(QUICK | dict(dataset="msvd", data=msvd, out=tmp_path / "run"))) == 0
    assert read(tmp_path / "run/captions/all/all.json")[0]["image_id"] == 2


@pytest.mark.whole
def test_video_files_go_through_both_networks(msvd, tmp_path, capsys):
    av = pytest.importorskip("av")
    from torchvision import models

    frames = [noise(i, (64, 48)) for i in range(24)]
    for i, length in enumerate([24, 3, 3]):
        with av.open(msvd / "YouTubeClips" / f"clip_{i}.avi", "w") as container:
            stream = container.add_stream("ffv1", rate=24, width=64, height=48, pix_fmt="bgr0")  # lossless
            for frame in [*map(av.VideoFrame.from_image, frames[:length]), None]:
                container.mux(stream.encode(frame))
    still = seeded_weights(tmp_path / "still.safetensors", models.resnet18)
    moving = seeded_weights(tmp_path / "moving.safetensors", models.video.r3d_18)
    flags = dict(
        dataset="msvd",
        data=msvd,
        encoder=tmp_path / "still.safetensors",
        video_encoder=tmp_path / "moving.safetensors",
        device="cpu",
    )
    assert ratt.main(["features", *as_flags(flags), "--out", str(tmp_path / "f.npz")]) == 0

    def prepared(chosen, short, crop, statistics):
        pixels = torch.from_numpy(np.stack([centre(frame, short, crop) for frame in chosen])) / 255
        return ((pixels - torch.tensor(statistics.mean)) / torch.tensor(statistics.std)).permute(0, 3, 1, 2)

    with torch.no_grad():
        clip = prepared(frames, 128, 112, models.video.R3D_18_Weights.KINETICS400_V1.transforms()).transpose(0, 1)
        picture = prepared(frames[::12], 256, 224, models.ResNet18_Weights.IMAGENET1K_V1.transforms())
        expected = torch.cat([moving(torch.stack([clip[:, :16], clip[:, 8:]])).mean(0), still(picture).mean(0)])
    np.testing.assert_allclose(np.load(tmp_path / "f.npz")["features"][0], expected, rtol=0.01, atol=1e-3)

    assert ratt.main(as_flags(QUICK | flags | dict(out=tmp_path / "run"))) == 0
    capsys.readouterr()
    assert ratt.main(["caption", str(tmp_path / "run"), str(msvd / "YouTubeClips"), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == 3
    os.truncate(msvd / "YouTubeClips/clip_1.avi", 100)
    assert ratt.main(["features", *as_flags(flags), "--out", str(tmp_path / "f.npz")]) == 1
    assert "clip_1.avi" in capsys.readouterr().err


def test_box_features_by_hand(tmp_path):
    boxes = [(7, [0, 0, 10, 10], 0), (7, [50, 10, 50, 10], 0), (7, [0, 0, 100, 80], 1)]
    content = {
        "images": [{"id": 1, "width": 100, "height": 80}],
        "categories": [{"id": 7}, {"id": 2}],
        "annotations": [{"image_id": 1, "category_id": c, "bbox": box, "iscrowd": crowd} for c, box, crowd in boxes],
    }
    (tmp_path / "annotations").mkdir()
    for part in ("train", "val"):
        (tmp_path / f"annotations/instances_{part}2014.json").write_text(json.dumps(content))
    found = features.load(configure(dataset="coco", data=tmp_path, encoder="boxes"), [Image(1, "")], CPU)
    assert found.matrix[0].tolist() == pytest.approx([0, 0, 0, 0, np.log2(3), 0.5, 0.75, 0.1875], abs=1e-3)

    content["images"].append({"id": 2, "width": 9, "height": 9})
    (tmp_path / "annotations/instances_val2014.json").write_text(json.dumps(content))
    listed = configure(dataset="coco", data=tmp_path, encoder="boxes", images="any")
    assert list(features.load(listed, [Image(1, "")], CPU).places) == ["1"]  # `features` writes these
    for box in ([1, 2, 3], [0, 0, -5, 5], [0, 0, "5", 5], None):
        content["annotations"][0]["bbox"] = box
        (tmp_path / "annotations/instances_val2014.json").write_text(json.dumps(content))
        with pytest.raises(UserError, match=r"image 1, of 100×80 pixels, has the box"):
            features.load(listed, [Image(1, "")], CPU)


def test_any_decoders_error_and_32_bit_pixels_can_be_skipped(photos, monkeypatch):
    PIL.new("F", (4, 4), 0.5).save(photos[0].path, "TIFF")
    with pytest.raises(UserError, match="0.jpg: 32-bit pixels"):
        extract(Counting(), photos[:2], False)
    monkeypatch.setattr(encoders, "read_photo", lambda path: {}["exif"] if path == photos[5].path else read_photo(path))
    assert len(extract(Counting(), photos, True).places) == 18


def test_cocos_known_corrupt_photo_passes_with_a_note(photos, tmp_path, capsys):
    (tmp_path / data.COCO.corrupt_photos[0]).write_bytes(b"junk")
    found = extract(Counting(), [*photos, Image(167126, str(tmp_path / data.COCO.corrupt_photos[0]))], False)
    assert len(found.places) == 20 and "known to be corrupt" in capsys.readouterr().err


def test_an_emptied_cache_file_is_made_again(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("RATT_CACHE", str(tmp_path / "cache"))
    first = extract(Counting(), photos, False).of(photos)
    for shard in tmp_path.glob("cache/features/*/*.npz"):
        shard.write_bytes(b"")
    assert np.array_equal(extract(encoder := Counting(), photos, False).of(photos), first) and encoder.encoded


def test_two_photos_never_share_one_npy_file(tmp_path):
    images = [Image(name, name) for name in ("a/001.jpg", "b/001.jpg")]
    np.save(tmp_path / "001.npy", [1.0])
    with pytest.raises(UserError, match="fits both a/001.jpg and b/001.jpg"):
        read_npy_folder(tmp_path, images)
    for value, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "001.npy", [value])
    assert read_npy_folder(tmp_path, images).of(images).tolist() == [[0], [1]]


def test_a_transformers_model_gives_its_own_features_and_a_run_knows_its_weights(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(fast, "has_bf16", lambda device: True)
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, image_size=32)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.1, 0.2, 0.3])
    rows = toy_rows(["blocks"], 10)
    for name, pools in (("a/vit", False), ("b/vit", True)):
        model = transformers.ViTModel(transformers.ViTConfig(**sizes), add_pooling_layer=pools).eval()
        model.save_pretrained(tmp_path / name), processor.save_pretrained(tmp_path / name)
        output = model(**processor(PIL.open(rows[0][0]), return_tensors="pt"))
        expected = output.pooler_output if pools else output.last_hidden_state[:, 0]
        found = {}
        for precision in ("fp32", "auto"):
            encoder = make_encoder(str(tmp_path / name), configure(precision=precision), CPU)
            found[precision] = extract(encoder, [Image(0, rows[0][0])], False).matrix
        np.testing.assert_allclose(found["fp32"], expected.detach(), rtol=2e-3, atol=1e-4)
        assert 0 < np.abs(found["auto"] - found["fp32"]).max() < 0.05  # bf16 has 8 bits, and these reach about 2
    flags = dict(dataset="table", data=write_table(tmp_path / "t.csv", rows), encoder=tmp_path / "a/vit")
    assert ratt.main(as_flags(QUICK | flags | dict(out=tmp_path / "run"))) == 0
    moved = shutil.move(tmp_path / "a/vit", tmp_path / "elsewhere")
    caption = ["caption", str(tmp_path / "run"), rows[0][0], "--encoder"]
    assert [ratt.main([*caption, str(folder)]) for folder in (moved, tmp_path / "b/vit")] == [0, 1]
    assert "has other weights" in capsys.readouterr().err


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_fewer_bits_in_a_16_bit_file_keep_their_contrast(bits, tmp_path):
    expected = np.array(noise(0))
    expected[0, 0] = 255
    deep = expected.astype(np.uint16) << (bits - 8)
    for name in ("grey.png", "grey.tif", "grey.pgm"):
        PIL.fromarray(deep[..., 0]).save(tmp_path / name)
        assert (np.asarray(read_photo(str(tmp_path / name))) == expected[..., :1]).all()
    height, width, _ = deep.shape
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in deep)
    chunks = [b"IHDR" + struct.pack(">II5B", width, height, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(lines), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    (tmp_path / "colour.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert (np.asarray(read_photo(str(tmp_path / "colour.png"))) == expected).all()


@pytest.mark.parametrize("name", ["a.ppm", "a.png", "a.tif"])
def test_twelve_bits_in_a_ppm_in_grey_with_alpha_and_in_a_tiff_are_not_black(name, tmp_path):
    grey = np.arange(240, dtype=np.uint16).reshape(12, 20)
    if name == "a.png":
        lines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.dstack([grey << 4, 0 * grey + 65535]))
        chunks = [b"IHDR" + struct.pack(">II5B", 20, 12, 16, 4, 0, 0, 0), b"IDAT" + zlib.compress(lines), b"IEND"]
        whole = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
        (tmp_path / name).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(whole))
    else:
        cv2.imwrite(str(tmp_path / name), np.dstack([grey << 4] * 3))
    assert np.array_equal(read_photo(str(tmp_path / name)), np.dstack([grey] * 3))
