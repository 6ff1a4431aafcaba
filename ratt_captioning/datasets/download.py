"""Fetches, verifies and unpacks a dataset's files."""

import hashlib
import os
import shutil
import time
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tqdm import tqdm

from base import UserError, say
from data import FLICKR30K
from ratt_captioning.errors import writing
from ratt_captioning.files import check_still_held, locked
from ratt_captioning.settings import Config, download_folder
from ratt_captioning.storage.older import rules_of

FRUITLESS_TRIES = 4
TIMEOUT = 60  # seconds


class Remote(NamedTuple):
    address: str
    md5: str = ""  # where none is published, a zip's own checksums still catch damage
    unpacks: tuple[str, ...] = ()  # what is taken from the zip; nothing, for a file kept as it is
    size: float = 0  # bytes, roughly; the server says how many exactly

    @property
    def name(self) -> str:
        return self.address.rsplit("/", 1)[1]

    @property
    def url(self) -> str:
        mirror = os.environ.get("RATT_MIRROR")
        return f"{mirror.rstrip('/')}/{self.name}" if mirror else self.address

    def is_in(self, root: Path) -> bool:
        return all((root / name).exists() for name in self.unpacks or [self.name])


_SITE = "https://s3.amazonaws.com/images.cocodataset.org"
_KARPATHY = "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip"
_LISTING = "annotations/image_info_test2014"
COCO_TEST_SERVER = [  # only `submit` needs these
    Remote(f"{_SITE}/zips/test2014.zip", "04127eef689ceac55e3a572c2c92f264", ("test2014",)),
    Remote(f"{_SITE}/{_LISTING}.zip", "25304cbbafb2117fb801c0f7218fdbba", (f"{_LISTING}.json",)),
]
_KINDS = tuple(f"annotations/{kind}_{part}2014.json" for kind in ("captions", "instances") for part in ("train", "val"))
_LABELS = Remote(f"{_SITE}/annotations/annotations_trainval2014.zip", "0a379cfc70b0e71301e0f377548639bd", _KINDS, 25e7)
_PHOTOS = [
    Remote(f"{_SITE}/zips/train2014.zip", "0da8c0bd3d6becc4dcb32757491aca88", ("train2014",), 13.51e9),
    Remote(f"{_SITE}/zips/val2014.zip", "a3d79f5ed8d289b7a7554ce06a5782b3", ("val2014",), 6.65e9),
]


def coco_downloads(config: Config) -> list[Remote]:
    wanted = [_LABELS]
    if config.split == "karpathy":
        wanted.append(Remote(_KARPATHY, unpacks=("dataset_coco.json",), size=0.04e9))
    return wanted if config.features or config.encoder == "boxes" else wanted + _PHOTOS


def flickr30k_downloads(config: Config) -> list[Remote]:
    site = "https://raw.githubusercontent.com/BryanPlummer/flickr30k_entities/master"
    if config.split == "karpathy" and rules_of(config).finds_karpathy:
        return [Remote(_KARPATHY, unpacks=("dataset_flickr30k.json",), size=0.04e9)]
    return [Remote(f"{site}/{name}") for name in ("annotations.zip", "train.txt", "val.txt", "test.txt")]


DOWNLOADS = {"coco": coco_downloads, "flickr30k": flickr30k_downloads}  # the files that a run needs


def lacking(config: Config) -> list[Remote]:
    """What a run must download. That is nothing if the user has named a folder of their own."""
    root = download_folder(config.dataset)
    is_ours = config.data == str(root) and config.dataset in DOWNLOADS
    return [remote for remote in DOWNLOADS[config.dataset](config) if not remote.is_in(root)] if is_ours else []


def disk_for(sizes: Mapping[Remote, float]) -> float:
    """Photos unpack to their zip's size and JSON to a few times it; one zip lies beside them at a time."""
    unpacked = sum(size * (4 if "".join(remote.unpacks).endswith(".json") else 1) for remote, size in sizes.items())
    return unpacked + max(sizes.values(), default=0)


def fetch(config: Config) -> None:
    root = download_folder(config.dataset)
    download(lacking(config), root)
    if config.data == str(download_folder("flickr30k")) and not config.features and not any(root.rglob("*.jpg")):
        how = f"unpack flickr30k-images.tar so that {root / 'flickr30k-images'} has them, and rerun"
        raise UserError(f"Flickr30k's photos are given on request: fill in the form at {FLICKR30K.page}, {how}")


def unreachable(remote: Remote, error: object) -> UserError:
    how = "rerun to go on, set RATT_MIRROR to another server, or name a copy of the data with --data"
    return UserError(f"cannot fetch {remote.url} ({error}); {how}")


def _patiently(request: Request) -> Any:
    """Open an address, waiting for a server that is busy: as long as it asks, or longer each time."""
    for pause in (5, 15, 45, 120, 300):
        try:
            return urlopen(request, timeout=TIMEOUT)
        except HTTPError as error:
            if error.code not in (408, 429, 500, 502, 503, 504):
                raise
            asked = error.headers.get("Retry-After", "")
            seconds = min(int(asked), 3600) if asked.isdecimal() else pause
            say(f"{request.full_url}: {error}; asking again in {seconds} s")
            time.sleep(seconds)
    return urlopen(request, timeout=TIMEOUT)


def size_of(remote: Remote) -> int:
    try:
        with _patiently(Request(remote.url, method="HEAD")) as response:
            return int(response.headers["Content-Length"] or "no size given")
    except (OSError, HTTPException, ValueError) as error:
        raise unreachable(remote, error) from error


def transfer(remote: Remote, size: int, path: Path) -> None:
    """Append to `path` until it is whole, asking again whenever the connection drops."""
    with (
        path.open("ab") as file,
        tqdm(total=size, initial=file.tell(), desc=remote.name, unit="B", unit_scale=True) as bar,
    ):
        fruitless = 0
        checked = 0.0
        furthest = file.tell()
        while file.tell() < size:
            cause: object = "the connection closed early"
            try:
                with _patiently(Request(remote.url, headers={"Range": f"bytes={file.tell()}-"})) as response:
                    if response.status != 206:  # this server can only start over
                        file.seek(file.truncate(0))
                        bar.reset()
                    while block := response.read1(1 << 20):
                        if time.time() - checked > 1:  # it reads the lock's file, and a block may have 16 kB
                            check_still_held(path)
                            checked = time.time()
                        with writing(path):
                            bar.update(file.write(block))
                            file.flush()
            except (OSError, HTTPException) as error:
                if isinstance(error, HTTPError):
                    raise unreachable(remote, error) from error
                cause = error
            fruitless = 0 if file.tell() > furthest else fruitless + 1
            furthest = max(furthest, file.tell())
            if fruitless == FRUITLESS_TRIES:
                raise unreachable(remote, cause)
            time.sleep(fruitless)


def install(remote: Remote, path: Path, root: Path) -> None:
    """Verify the file, unpack it out of sight, and only then give the pieces their names."""
    staging = root / ".unpacking"
    try:
        if remote.md5:
            with path.open("rb") as file:
                if (found := hashlib.file_digest(file, "md5").hexdigest()) != remote.md5:
                    raise zipfile.BadZipFile(f"its MD5 checksum is {found}, not {remote.md5}")
        if remote.name.endswith(".zip"):
            with zipfile.ZipFile(path) as archive:
                if not remote.unpacks and (damaged := archive.testzip()):
                    raise zipfile.BadZipFile(f"{damaged} is damaged")
                shutil.rmtree(staging, ignore_errors=True)
                archive.extractall(staging, [name for name in archive.namelist() if name.startswith(remote.unpacks)])
        if not all((staging / name).exists() for name in remote.unpacks):
            raise zipfile.BadZipFile(f"it lacks some of {', '.join(remote.unpacks)}")
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        path.unlink()
        raise UserError(f"{remote.url} is not the right file ({error}); rerun, or try another mirror") from error
    for name in remote.unpacks:
        (root / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(root / name)
    shutil.rmtree(staging, ignore_errors=True)
    if remote.unpacks:
        path.unlink()
    else:
        path.replace(root / remote.name)


def download(remotes: Sequence[Remote], root: Path) -> None:
    if all(remote.is_in(root) for remote in remotes):  # then a read-only cache will do
        return
    with locked(root / ".lock"), writing(root):
        sizes = {remote: size_of(remote) for remote in remotes if not remote.is_in(root)}
        if not sizes:
            return
        shutil.rmtree(root / ".unpacking", ignore_errors=True)
        partial = {remote: root / f"{remote.name}.partial" for remote in sizes}
        have = sum(path.stat().st_size for path in partial.values() if path.exists())
        needed = disk_for(sizes) - have
        free = shutil.disk_usage(root).free
        how = f"that needs {needed / 1e9:.2f} GB of disk"
        say(f"downloading {(sum(sizes.values()) - have) / 1e9:.2f} GB into {root}; {how}")
        if needed > free:
            raise UserError(f"{root} has only {free / 1e9:.2f} GB free; make room, or set RATT_CACHE to a larger disk")
        for remote, size in sizes.items():
            transfer(remote, size, partial[remote])
            install(remote, partial[remote], root)
