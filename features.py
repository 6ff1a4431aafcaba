"""Photos and clips to feature vectors, and the cache and files that hold them."""

import hashlib
import io
import logging
import math
import os
import zipfile
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from PIL import Image as PIL
from PIL import ImageCms, ImageOps
from torch import Tensor
from tqdm import tqdm

from config import Config
from data import Image, expecting
from files import UserError, _checksum, _cores, cache_folder, check_format, digest, read_json, say, stamp, write_whole

FORMAT = 1
RECIPE = 2  # raise it whenever a photo would get another feature, so that the cache starts anew
MAX_PIXELS = 300_000_000  # a 200-megapixel phone photo passes
PIL.MAX_IMAGE_PIXELS = None  # `open_photo` checks ours instead
SHARD = 256  # photos per cache file: the most that an interrupted extraction does again
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
KINETICS = (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)
CLIP_FRAMES, CLIP_STRIDE, FRAMES_PER_SECOND = 16, 8, 2
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
VIDEO_NETWORKS = ("r3d_18", "mc3_18", "r2plus1d_18")
UNREADABLE = (Exception,)  # on a damaged file, Pillow's and PyAV's decoders raise errors of every kind
_MAX_WIDTH, _MAX_VALUE = 32_768, 1e9  # the task guesser keeps sums of width² products of two values
_NOT_NPZ = (KeyError, ValueError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error)
_KNOWN_CORRUPT = "COCO_train2014_000000167126.jpg"  # in the official zip


@dataclass
class Features:
    """The vectors of some images, by id."""

    rows: dict[str, int]
    matrix: np.ndarray
    encoder: str = ""  # empty where a file does not say what made it
    weights: str = ""  # the encoder's fingerprint, where the features come straight from photos
    checksum: str = ""  # the same, also where a file gives it

    def of(self, images: Sequence[Image]) -> np.ndarray:
        return self.matrix[[self.rows[str(image.id)] for image in images]]


def report_problems(problems: Sequence[str], total: int, skip: bool) -> None:
    if known := [problem for problem in problems if _KNOWN_CORRUPT in problem]:
        say(f"note: COCO's own copy of {_KNOWN_CORRUPT} is known to be corrupt; going on without it")
    if problems := [problem for problem in problems if problem not in known]:
        summary = f"{len(problems)} of {total} images are missing or unreadable (the first: {problems[0]})"
        if not skip:
            raise UserError(f"{summary}; mend that, or leave them out with --skip-missing")
        say(f"{summary}; going on without them")


def open_photo(path: str) -> PIL.Image:
    """Reads the header only."""
    photo = PIL.open(path)
    if photo.width * photo.height > MAX_PIXELS:
        photo.close()
        raise ValueError(f"{photo.width}×{photo.height} pixels are over the limit of {MAX_PIXELS:,}")
    return photo


def read_photo(path: str | PIL.Image) -> PIL.Image:
    """As a picture viewer shows it: upright, in sRGB, and on white where it is transparent."""
    with nullcontext(path) if isinstance(path, PIL.Image) else open_photo(path) as stored:
        if stored.mode == "F" or (stored.mode == "I" and stored.format != "PPM"):  # a 16-bit PGM opens as I
            raise ValueError("32-bit pixels have no fixed black and white; save the photo with 8 or 16 bits")
        photo = ImageOps.exif_transpose(stored)
    profile = photo.info.get("icc_profile")
    if photo.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        photo = PIL.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    if photo.has_transparency_data:
        photo = PIL.alpha_composite(PIL.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    if photo.mode not in ("L", "CMYK", "RGB"):
        photo = photo.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers, too, pass over a profile that does not fit the pixels
            srgb = ImageCms.createProfile("sRGB")
            photo = ImageCms.profileToProfile(photo, io.BytesIO(profile), srgb, outputMode="RGB") or photo
    return photo if photo.mode == "RGB" else photo.convert("RGB")


def centre(photo: PIL.Image, short: int, crop: int) -> np.ndarray:
    """Scale the short side and crop the centre, as torchvision does: (crop, crop, 3) bytes."""
    width, height = (int(short * side / min(photo.size)) for side in photo.size)
    left, top = round((width - crop) / 2), round((height - crop) / 2)
    x, y = photo.width / width, photo.height / height
    box = (left * x, top * y, (left + crop) * x, (top + crop) * y)
    return np.asarray(photo.resize((crop, crop), PIL.Resampling.BILINEAR, box))


def normalised(pixels: np.ndarray, statistics: tuple[Sequence[float], ...], device: torch.device) -> Tensor:
    """(n, ..., 3) bytes to (n, 3, ...) numbers, still stored channels last."""
    mean, deviation = (torch.tensor(values, device=device) for values in statistics)
    return ((torch.from_numpy(pixels).to(device) / 255 - mean) / deviation).movedim(-1, 1)


class Encoder:
    """`pixels`: the photo shrunk to 12×12, less its background. It needs no download, and suits the toy data."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device

    @cached_property
    def fingerprint(self) -> str:
        return "pixels"

    def _load(self) -> object:
        """Fetch and load the weights now, so that a fault in them is not taken for a photo's."""
        return None

    def check(self, path: str) -> None:
        open_photo(path).close()

    def read(self, path: Any) -> np.ndarray:
        """From a path or a PIL image. The part of the work that runs in other threads, ahead of `encode`."""
        return centre(read_photo(path), 12, 12)

    def encode(self, inputs: list[np.ndarray]) -> Tensor:
        pixels = torch.from_numpy(np.stack(inputs)).flatten(1, 2) / 255  # (photos, pixels, 3)
        background = pixels.median(1, keepdim=True).values
        contrast = pixels - background
        return torch.cat([contrast.flatten(1), contrast.norm(dim=2), 8 * background.flatten(1) - 4], 1)


def _model_file(model: str, name: str) -> Path:
    """From a model's folder, the hub's cache or the hub, in that order: what is cached needs no network."""
    if Path(model).is_dir():
        return Path(model, name)
    from huggingface_hub import hf_hub_download

    with suppress(Exception):
        return Path(hf_hub_download(model, name, local_files_only=True))
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.WARNING)  # says why it waits, and how long
    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        raise UserError(
            f"cannot fetch {name} of the encoder {model} from huggingface.co ({type(error).__name__}); check "
            "the name and the network, or give --encoder a model's folder or a ResNet's .safetensors file"
        ) from error


class ResNet(Encoder):
    """The pooled outputs of a frozen torchvision ResNet."""

    @cached_property
    def weights_file(self) -> Path:
        return Path(self.name) if self.name.endswith(".safetensors") else _model_file(self.name, "model.safetensors")

    @cached_property
    def fingerprint(self) -> str:
        return _checksum(self.weights_file)

    @cached_property
    def network(self) -> torch.nn.Module:
        from torchvision import models

        network = fitting_network(self.weights_file, {name: getattr(models, name) for name in RESNETS})
        return network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _load(self) -> object:
        return self.network

    def read(self, path: Any) -> np.ndarray:
        return centre(read_photo(path), 256, 224)

    def encode(self, inputs: list[np.ndarray]) -> Tensor:
        return self.network(normalised(np.stack(inputs), IMAGENET, self.device))


def fitting_network(path: Path, makers: dict[str, Callable[[], torch.nn.Module]]) -> torch.nn.Module:
    """The network that the file's weights fit, in eval mode and without its classifier."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        weights = {name: w for name, w in load_file(path).items() if not name.startswith("fc.")}
    except SafetensorError as error:
        raise UserError(f"{path} is not a readable .safetensors file ({error})") from error
    for make in makers.values():
        with torch.device("meta"):
            network = make()
        network.fc = torch.nn.Identity()
        if {k: w.shape for k, w in network.state_dict().items()} == {k: w.shape for k, w in weights.items()}:
            network.load_state_dict(weights, assign=True)
            return network.float().eval()
    raise UserError(f"the weights in {path} fit none of torchvision's {', '.join(makers)}")


class _Transformers(ResNet):
    """A vision model of `transformers`, with its own preprocessing."""

    @cached_property
    def files(self) -> list[Path]:
        return [
            self.weights_file,
            *(_model_file(self.name, f"{name}.json") for name in ("config", "preprocessor_config")),
        ]

    @cached_property
    def fingerprint(self) -> str:
        return digest(*map(_checksum, self.files))

    @cached_property
    def loaded(self) -> tuple[Any, Any, bool]:
        """The preprocessing, the network, and whether the checkpoint has its pooling layer."""
        try:
            import transformers
        except ImportError as error:
            raise UserError(f"the encoder {self.name} needs transformers: pip install transformers") from error
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        folder, safely = self.files[0].parent, dict[str, Any](trust_remote_code=False, local_files_only=True)
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(folder, **safely)
            model, loading = transformers.AutoModel.from_pretrained(folder, output_loading_info=True, **safely)
        except Exception as error:
            raise UserError(f"transformers cannot load {self.name} as a vision model ({error})") from error
        if lacking := [key for key in loading["missing_keys"] if "pooler" not in key]:
            raise UserError(f"{self.weights_file} lacks the weight {min(lacking)}; fetch it again")
        network = getattr(model, "vision_model", model)  # CLIP and its kin have a text model too
        return processor, network.float().eval().to(self.device), not loading["missing_keys"]

    def read(self, path: Any) -> np.ndarray:
        return self.loaded[0](read_photo(path), return_tensors="pt")["pixel_values"][0].numpy()

    def encode(self, inputs: list[np.ndarray]) -> Tensor:
        _, network, pools = self.loaded
        if len({pixels.shape for pixels in inputs}) > 1:
            return torch.cat([self.encode([pixels]) for pixels in inputs])
        output = network(pixel_values=torch.from_numpy(np.stack(inputs)).to(self.device))
        pooled = output.get("pooler_output") if pools else None  # a layer that the checkpoint lacks is random
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)

    def _load(self) -> object:
        return self.loaded


class Video(ResNet):
    """A clip's feature from a torchvision video network (standing in for C3D), joined to its frames'."""

    def __init__(self, name: str, video_name: str, device: torch.device) -> None:
        super().__init__(name, device)
        self.video_name = video_name

    @cached_property
    def fingerprint(self) -> str:
        own_file = self.video_name.endswith(".safetensors")
        video = ResNet(self.video_name, self.device).fingerprint if own_file else self.video_name
        return digest(ResNet(self.name, self.device).fingerprint, video)

    @cached_property
    def video_network(self) -> torch.nn.Module:
        from torchvision.models import video

        makers = {name: getattr(video, name) for name in VIDEO_NETWORKS}
        if self.video_name.endswith(".safetensors"):
            return fitting_network(Path(self.video_name), makers).to(self.device)
        if self.video_name not in makers:
            raise UserError(f"--video-encoder is one of {', '.join(makers)}, or a .safetensors file")
        try:
            network = makers[self.video_name](weights="KINETICS400_V1")
        except OSError as error:
            raise UserError(
                f"cannot fetch the weights of {self.video_name} ({error}); check the network, or give "
                "--video-encoder a .safetensors file"
            ) from error
        network.fc = torch.nn.Identity()
        return network.eval().to(self.device)

    def _load(self) -> object:
        if not find_spec("av"):
            raise UserError("reading video needs PyAV: pip install av")
        return self.network, self.video_network

    def check(self, path: str) -> None:
        import av

        with av.open(path, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise ValueError("no video stream")

    def read(self, path: str) -> np.ndarray:
        """Decodes, and runs both networks: a clip is a batch in itself."""
        import av

        small, large = [], []
        with av.open(path, metadata_errors="ignore") as container:
            stream = container.streams.video[0]
            every = max(1, round((stream.average_rate or 25) / FRAMES_PER_SECOND))
            for number, frame in enumerate(container.decode(stream)):
                picture = frame.to_image().rotate(frame.rotation, expand=True)
                small.append(centre(picture, 128, 112))
                if number % every == 0:
                    large.append(centre(picture, 256, 224))
        if not small:
            raise ValueError("no frames")
        small += small[-1:] * (CLIP_FRAMES - len(small))
        windows = [np.stack(small[i : i + CLIP_FRAMES]) for i in range(0, len(small) - CLIP_FRAMES + 1, CLIP_STRIDE)]
        with torch.no_grad():
            moving = [self.video_network(normalised(w[None], KINETICS, self.device)) for w in windows]
            still = [ResNet.encode(self, large[i : i + 16]) for i in range(0, len(large), 16)]
        return torch.cat([torch.cat(moving).mean(0), torch.cat(still).mean(0)]).cpu().numpy()

    def encode(self, inputs: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(inputs))


def make_encoder(name: str, config: Config, device: torch.device) -> Encoder:
    if config.dataset == "msvd":
        return Video(name, config.video_encoder, device)
    if name == "boxes":
        raise UserError("box features come from COCO's annotations, so a run on them cannot read photos")
    if name == "pixels" or name.startswith("timm/") or name.endswith(".safetensors"):
        return (Encoder if name == "pixels" else ResNet)(name, device)
    with _model_file(name, "model.safetensors").open("rb") as file:  # its header names the weights
        return (ResNet if b'"layer1.0.conv1.weight"' in file.read(1 << 20) else _Transformers)(name, device)


def reason(path: str, error: Exception) -> str:
    if isinstance(error, PIL.UnidentifiedImageError):
        return f"{path}: {'not a picture that Pillow reads' if os.path.getsize(path) else 'empty file'}"
    if isinstance(error, MemoryError) or "out of memory" in str(error):  # no fault of the file's
        raise error
    return f"{path}: {getattr(error, 'strerror', None) or str(error) or type(error).__name__}"


def read_ahead(encoder: Encoder, paths: Sequence[str]) -> Iterator[Future[np.ndarray]]:
    """Decode in threads, up to a shard ahead of the network."""
    pool = ThreadPoolExecutor(1 if isinstance(encoder, Video) else _cores())
    try:
        waiting: deque[Future[np.ndarray]] = deque()
        for path in paths:
            waiting.append(pool.submit(encoder.read, path))
            if len(waiting) > SHARD:
                yield waiting.popleft()
        yield from waiting
    finally:
        pool.shutdown(cancel_futures=True)


@torch.no_grad()
def encode_all(encoder: Encoder, paths: Sequence[str], problems: dict[str, str]) -> Iterator[dict[str, np.ndarray]]:
    """Path -> feature, a shard at a time. Files that cannot be read go into `problems`."""
    shard, batch = (8, 8) if isinstance(encoder, Video) else (SHARD, 64 if encoder.device.type == "cuda" else 8)
    futures = read_ahead(encoder, paths)
    with tqdm(total=len(paths), desc="features", unit=" files", disable=len(paths) < 50) as bar:
        for first in range(0, len(paths), shard):
            some = paths[first : first + shard]
            done: dict[str, np.ndarray] = {}
            for start in range(0, len(some), batch):
                inputs = {}
                for path in some[start : start + batch]:
                    try:
                        inputs[path] = next(futures).result()
                    except UNREADABLE as error:
                        problems[path] = reason(path, error)
                    bar.update()
                if inputs:
                    done |= dict(zip(inputs, encoder.encode(list(inputs.values())).half().cpu().numpy(), strict=True))
            if done:
                yield done


def save_npz(path: Path, ids: Sequence[str], matrix: np.ndarray, encoder: str, weights: str = "") -> None:
    buffer = io.BytesIO()
    np.savez(buffer, format=FORMAT, ids=np.array(ids), features=matrix, encoder=encoder, weights=weights)
    write_whole(path, buffer.getbuffer())


def _cached(folder: Path, path_of: dict[str, str]) -> dict[str, np.ndarray]:
    """Path -> feature, for the keys that the cache has. What a damaged shard held is simply made again."""
    vectors: dict[str, np.ndarray] = {}
    for shard in sorted(folder.glob("*.npz")):
        with suppress(*_NOT_NPZ), np.load(shard) as stored:
            if wanted := {path_of[k]: i for i, k in enumerate(stored["ids"].tolist()) if k in path_of}:
                vectors |= zip(wanted, stored["features"][list(wanted.values())], strict=True)
    return vectors


def extract(encoder: Encoder, images: Sequence[Image], skip_missing: bool) -> Features:
    """Features from the cache where it has them, and from the encoder otherwise."""
    paths = list(dict.fromkeys(image.path for image in images))
    problems: dict[str, str] = {}

    def passing(step: Callable[[str], Any], some: Sequence[str]) -> dict[str, Any]:
        """Path -> the result of a quick step. A file that fails it stops all work, unless it may be skipped."""
        results = {}
        for path in some:
            try:
                results[path] = step(path)
            except UNREADABLE as error:
                problems[path] = reason(path, error)
        if len(problems) == len(paths):
            how = "put them in place, or give ready features with --features"
            raise UserError(f"none of the {len(paths)} images can be read (the first: {problems[paths[0]]}); {how}")
        if not skip_missing:
            report_problems([p for p in problems.values() if _KNOWN_CORRUPT not in p], len(paths), skip=False)
        return results

    keys = passing(lambda path: hashlib.sha256(os.fsencode(stamp(path))).hexdigest()[:32], paths)
    folder = cache_folder() / "features" / digest(FORMAT, RECIPE, encoder.fingerprint)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # of many workers, one extracts and the rest find it done
        vectors = _cached(folder, {key: path for path, key in keys.items()})
        if todo := [path for path in keys if path not in vectors]:
            encoder._load()
        for done in encode_all(encoder, list(passing(encoder.check, todo)), problems):
            ids = [keys[path] for path in done]
            save_npz(folder / f"{digest(ids)}.npz", ids, np.stack(list(done.values())), encoder.name)
            vectors |= done
    report_problems([problems[p] for p in paths if p in problems], len(paths), skip_missing and bool(vectors))
    row = {path: number for number, path in enumerate(vectors)}
    rows = {str(image.id): row[image.path] for image in images if image.path in row}
    matrix = checked(np.stack(list(vectors.values())), list(vectors), Path(encoder.name))
    return Features(rows, matrix, encoder.name, encoder.fingerprint, encoder.fingerprint)


def checked(matrix: np.ndarray, ids: Sequence[str], source: Path) -> np.ndarray:
    if matrix.ndim != 2 or len(matrix) != len(ids) or not matrix.size or matrix.dtype.kind not in "fiub":
        raise UserError(f"{source}: needs a row of numbers for each of its {len(ids)} ids, not {matrix.shape}")
    if matrix.shape[1] > _MAX_WIDTH:
        raise UserError(
            f"{source}: a feature has {matrix.shape[1]:,} numbers; the limit is {_MAX_WIDTH:,}, so pool them"
        )
    matrix = matrix if matrix.dtype == np.float16 else matrix.astype(np.float32, copy=False)
    extremes = torch.stack([torch.from_numpy(matrix).amin(1), torch.from_numpy(matrix).amax(1)]).float()
    if len(bad := (~(extremes.abs() <= _MAX_VALUE).all(0)).nonzero()):
        raise UserError(
            f"{source}: {len(bad)} row(s) hold a number beyond ±{_MAX_VALUE:g}, NaN or infinity "
            f"(the first: id {ids[int(bad[0])]}); make them again"
        )
    return matrix


def read_npz(path: Path) -> Features:
    try:
        with zipfile.ZipFile(path), np.load(path) as stored:
            check_format(int(stored.get("format", FORMAT)), FORMAT, path)
            ids, matrix = stored["ids"].astype(str).ravel().tolist(), stored["features"]
            encoder, checksum = (str(stored.get(name, "")) for name in ("encoder", "weights"))
    except _NOT_NPZ as error:
        raise UserError(f"{path} is not an .npz file with the arrays ids and features ({error})") from error
    if twice := [name for name, count in Counter(ids).items() if count > 1]:
        raise UserError(f"{path}: {len(twice)} id(s) stand twice or more (the first: {twice[0]}); keep one row each")
    return Features({name: row for row, name in enumerate(ids)}, checked(matrix, ids, path), encoder, "", checksum)


def read_npy_folder(folder: Path, images: Sequence[Image]) -> Features:
    """A file per image or clip, NAME.npy or NAME.avi.npy, in folders as a table has them or not.

    Several rows are frames, and are averaged.
    """
    files = {path.stem: path for path in folder.glob("*.npy")}
    files = {Path(stem).stem: path for stem, path in files.items()} | files
    vectors: dict[str, np.ndarray] = {}
    owners: dict[Path, str] = {}
    for image in images:
        names = [image.id, os.path.splitext(image.id)[0]] if isinstance(image.id, str) else []
        nested = [folder / f"{name}.npy" for name in names]
        if path := next(filter(Path.is_file, nested), files.get(Path(image.path).stem)):
            if owners.setdefault(path, image.path) != image.path:
                raise UserError(
                    f"{path} fits both {owners[path]} and {image.path}; give each its own, as {image.id}.npy"
                )
            try:
                frames = np.atleast_2d(np.load(path)).astype(np.float32)
            except (ValueError, EOFError) as error:
                raise UserError(f"{path} is not a readable .npy file ({error})") from error
            vectors[str(image.id)] = checked(frames, [path.stem] * len(frames), path).mean(0)
            if frames.shape[1] != (width := len(next(iter(vectors.values())))):
                raise UserError(f"{path} has {frames.shape[1]} numbers a frame, and the files before it {width}")
    if not vectors:
        raise UserError(
            f"{folder} has no .npy file named after an image or clip, such as {Path(images[0].path).stem}.npy"
        )
    return Features({name: row for row, name in enumerate(vectors)}, np.stack(list(vectors.values())))


def _box_rows(path: Path) -> dict[str, np.ndarray]:
    """Per category: log2(1 + count), then its largest box's 2·sqrt(share of the area) and centre."""
    keys = "images annotations categories id width height image_id category_id bbox iscrowd"
    content = read_json(path, frozenset(keys.split()))
    with expecting(path, "a COCO instances file with boxes"):
        place = {number: i for i, number in enumerate(sorted(category["id"] for category in content["categories"]))}
        sizes = {image["id"]: (image["width"], image["height"]) for image in content["images"]}
        found = defaultdict(list)
        for box in content["annotations"]:
            if not box.get("iscrowd"):
                (x, y, w, h), (width, height) = box["bbox"], sizes[box["image_id"]]
                size = 2 * math.sqrt(w * h / (width * height))
                found[box["image_id"], place[box["category_id"]]].append(
                    (size, (x + w / 2) / width, (y + h / 2) / height)
                )
    rows = {str(image): np.zeros((len(place), 4), np.float16) for image in sizes}
    for (image, category), boxes in found.items():
        rows[str(image)][category] = math.log2(1 + len(boxes)), *max(boxes)
    return rows


def _from_boxes(config: Config) -> Path:
    """A cached feature file made from COCO's instance files, with no photo."""
    if config.dataset != "coco":
        raise UserError("--encoder boxes reads COCO's instance files, so it needs --dataset coco")
    sources = [Path(config.data, f"annotations/instances_{part}2014.json") for part in ("train", "val")]
    path = cache_folder() / "features" / f"boxes-{digest(RECIPE, *map(stamp, sources))}.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not zipfile.is_zipfile(path):
            rows = {image: row.flatten() for source in sources for image, row in _box_rows(source).items()}
            save_npz(path, list(rows), np.stack(list(rows.values())), "boxes")
    return path


def load(config: Config, images: Sequence[Image], device: torch.device) -> Features:
    """The images' features, from wherever the settings say."""
    if not config.features and config.encoder != "boxes":
        return extract(make_encoder(config.encoder, config, device), images, config.skip_missing)
    path = Path(config.features) if config.features else _from_boxes(config)
    found = read_npy_folder(path, images) if path.is_dir() else read_npz(path)
    ids = {str(image.id): os.path.basename(image.path) for image in images}
    lacking = [f"id {name}: no feature in {path} for {file}" for name, file in ids.items() if name not in found.rows]
    report_problems(lacking, len(ids), config.skip_missing)
    return found
