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
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from PIL import Image as PIL
from PIL import ImageCms, ImageOps
from torch import Tensor
from tqdm import tqdm

from config import Config
from data import Image, expecting
from files import UserError, cache_folder, check_format, digest, read_json, say, stamp, write_whole

FORMAT = 1
RECIPE = 1  # raise it whenever a photo would get another feature, so that the cache starts anew
MAX_PIXELS = 300_000_000  # a 200-megapixel phone photo passes
PIL.MAX_IMAGE_PIXELS = None  # `open_photo` checks ours instead
SHARD = 256  # photos per cache file: the most that an interrupted extraction does again
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
KINETICS = (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)
CLIP_FRAMES, CLIP_STRIDE, FRAMES_PER_SECOND = 16, 8, 2
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
VIDEO_NETWORKS = ("r3d_18", "mc3_18", "r2plus1d_18")
UNREADABLE = (OSError, ValueError, SyntaxError)  # what Pillow and PyAV raise


@dataclass
class Features:
    """The vectors of some images, by id."""

    rows: dict[str, int]
    matrix: np.ndarray
    encoder: str = ""  # empty where a file does not say what made it
    weights: str = ""  # the encoder's fingerprint, where the features come straight from photos

    def of(self, images: Sequence[Image]) -> np.ndarray:
        return self.matrix[[self.rows[str(image.id)] for image in images]]


def report_problems(problems: Sequence[str], total: int, skip: bool) -> None:
    if problems:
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


def read_photo(path: str) -> PIL.Image:
    """As a picture viewer shows it: upright, in sRGB, and on white where it is transparent."""
    with open_photo(path) as stored:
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

    def check(self, path: str) -> None:
        open_photo(path).close()

    def read(self, path: str) -> np.ndarray:
        """The part of the work that runs in other threads, ahead of `encode`."""
        return centre(read_photo(path), 12, 12)

    def encode(self, inputs: list[np.ndarray]) -> Tensor:
        pixels = torch.from_numpy(np.stack(inputs)).flatten(1, 2) / 255  # (photos, pixels, 3)
        background = pixels.median(1, keepdim=True).values
        contrast = pixels - background
        return torch.cat([contrast.flatten(1), contrast.norm(dim=2), 8 * background.flatten(1) - 4], 1)


class ResNet(Encoder):
    """The pooled outputs of a frozen torchvision ResNet."""

    @cached_property
    def weights_file(self) -> Path:
        if self.name.endswith(".safetensors"):
            return Path(self.name)
        from huggingface_hub import hf_hub_download

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        try:
            return Path(hf_hub_download(self.name, "model.safetensors"))
        except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
            raise UserError(
                f"cannot fetch the encoder {self.name} from huggingface.co ({type(error).__name__}); check "
                "the name and the network, or give --encoder a ResNet's .safetensors file"
            ) from error

    @cached_property
    def fingerprint(self) -> str:
        with self.weights_file.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @cached_property
    def network(self) -> torch.nn.Module:
        from torchvision import models

        network = fitting_network(self.weights_file, {name: getattr(models, name) for name in RESNETS})
        return network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def read(self, path: str) -> np.ndarray:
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

    def check(self, path: str) -> None:
        try:
            import av
        except ImportError as error:
            raise UserError("reading video needs PyAV: pip install av") from error
        with av.open(path) as container:
            if not container.streams.video:
                raise ValueError("no video stream")

    def read(self, path: str) -> np.ndarray:
        """Decodes, and runs both networks: a clip is a batch in itself."""
        import av

        small, large = [], []
        with av.open(path) as container:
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
    return (Encoder if name == "pixels" else ResNet)(name, device)


def reason(path: str, error: Exception) -> str:
    if isinstance(error, PIL.UnidentifiedImageError):
        return f"{path}: {'not a picture that Pillow reads' if os.path.getsize(path) else 'empty file'}"
    return f"{path}: {getattr(error, 'strerror', None) or error}"


def read_ahead(encoder: Encoder, paths: Sequence[str]) -> Iterator[Future[np.ndarray]]:
    """Decode in threads, up to a shard ahead of the network."""
    pool = ThreadPoolExecutor(1 if isinstance(encoder, Video) else min(16, os.cpu_count() or 1))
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


def save_npz(path: Path, ids: Sequence[str], matrix: np.ndarray, encoder: str) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, format=FORMAT, ids=np.array(ids), features=matrix, encoder=encoder)
    write_whole(path, buffer.getbuffer())


def extract(encoder: Encoder, images: Sequence[Image], skip_missing: bool) -> Features:
    """Features from the cache where it has them, and from the encoder otherwise."""
    paths = list(dict.fromkeys(image.path for image in images))
    problems: dict[str, str] = {}
    keys: dict[str, str] = {}
    for path in paths:
        try:
            keys[path] = hashlib.sha256(os.fsencode(stamp(path))).hexdigest()[:32]
        except UNREADABLE as error:
            problems[path] = reason(path, error)
    if not keys:
        raise UserError(
            f"none of the {len(paths)} images is there (the first: {problems[paths[0]]}); put them in place, "
            "or give ready features with --features"
        )
    if not skip_missing:
        report_problems(list(problems.values()), len(paths), skip=False)

    folder = cache_folder() / "features" / digest(FORMAT, RECIPE, encoder.fingerprint)
    folder.mkdir(parents=True, exist_ok=True)
    path_of = {key: path for path, key in keys.items()}
    vectors: dict[str, np.ndarray] = {}
    with FileLock(folder / "lock"):  # of many workers, one extracts and the rest find it done
        for shard in sorted(folder.glob("*.npz")):
            with np.load(shard) as stored:
                if wanted := {path_of[k]: i for i, k in enumerate(stored["ids"].tolist()) if k in path_of}:
                    vectors |= zip(wanted, stored["features"][list(wanted.values())], strict=True)
        for path in (path for path in keys if path not in vectors):
            try:
                encoder.check(path)
            except UNREADABLE as error:
                problems[path] = reason(path, error)
        if not skip_missing:
            report_problems(list(problems.values()), len(paths), skip=False)
        for done in encode_all(encoder, [p for p in keys if p not in vectors and p not in problems], problems):
            ids = [keys[path] for path in done]
            save_npz(folder / f"{digest(ids)}.npz", ids, np.stack(list(done.values())), encoder.name)
            vectors |= done
    report_problems([problems[p] for p in paths if p in problems], len(paths), skip_missing and bool(vectors))
    row = {path: number for number, path in enumerate(vectors)}
    rows = {str(image.id): row[image.path] for image in images if image.path in row}
    return Features(rows, np.stack(list(vectors.values())), encoder.name, encoder.fingerprint)


def checked(matrix: np.ndarray, ids: Sequence[str], source: Path) -> np.ndarray:
    if matrix.ndim != 2 or len(matrix) != len(ids) or not matrix.size or matrix.dtype.kind not in "fiub":
        raise UserError(f"{source}: needs a row of numbers for each of its {len(ids)} ids, not {matrix.shape}")
    matrix = matrix if matrix.dtype == np.float16 else matrix.astype(np.float32, copy=False)
    extremes = torch.stack([torch.from_numpy(matrix).amin(1), torch.from_numpy(matrix).amax(1)])
    if len(bad := (~extremes.isfinite().all(0)).nonzero()):
        raise UserError(
            f"{source}: {len(bad)} row(s) hold NaN or infinity (the first: id {ids[int(bad[0])]}); make them again"
        )
    return matrix


def read_npz(path: Path) -> Features:
    try:
        with zipfile.ZipFile(path), np.load(path) as stored:
            check_format(int(stored.get("format", FORMAT)), FORMAT, path)
            ids, matrix = stored["ids"].astype(str).tolist(), stored["features"]
            encoder = str(stored.get("encoder", ""))
    except (KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is not an .npz file with the arrays ids and features ({error})") from error
    if twice := [name for name, count in Counter(ids).items() if count > 1]:
        raise UserError(f"{path}: {len(twice)} id(s) stand twice or more (the first: {twice[0]}); keep one row each")
    return Features({name: row for row, name in enumerate(ids)}, checked(matrix, ids, path), encoder)


def read_npy_folder(folder: Path, images: Sequence[Image]) -> Features:
    """A file per clip, NAME.npy or NAME.avi.npy; several rows are frames, and are averaged."""
    files = {path.stem: path for path in folder.glob("*.npy")}
    files = {Path(stem).stem: path for stem, path in files.items()} | files
    vectors: dict[str, np.ndarray] = {}
    for image in images:
        if path := files.get(Path(image.path).stem):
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
        if not path.exists():
            rows = {image: row.flatten() for source in sources for image, row in _box_rows(source).items()}
            save_npz(path, list(rows), np.stack(list(rows.values())), "boxes")
    return path


def load(config: Config, images: Sequence[Image], device: torch.device) -> Features:
    """The images' features, from wherever the settings say."""
    if not config.features and config.encoder != "boxes":
        return extract(make_encoder(config.encoder, config, device), images, config.skip_missing)
    path = Path(config.features) if config.features else _from_boxes(config)
    found = read_npy_folder(path, images) if path.is_dir() else read_npz(path)
    ids = list(dict.fromkeys(str(image.id) for image in images))
    lacking = [f"id {name}: no feature in {path}" for name in ids if name not in found.rows]
    report_problems(lacking, len(ids), config.skip_missing)
    return found
