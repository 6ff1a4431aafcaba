"""Downloads, against a local server that misbehaves."""

import hashlib
import io
import json
import os
import random
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from helpers import as_flags, checkout_without_fingerprints, read, reproduce, rows_of

import ratt
from base import UserError
from config import PAPER_ENCODER
from data import COCO_TASKS
from ratt_captioning.commands import caption
from ratt_captioning.datasets import download, toy
from ratt_captioning.datasets.download import COCO_TEST_SERVER, DOWNLOADS, coco_downloads
from ratt_captioning.settings import configure, download_folder


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


FILES = {f"photos/{i}.jpg": random.Random(i).randbytes(3000) for i in range(3)}
ZIP = zipped(FILES)
COCO_REMOTES = coco_downloads(configure(dataset="coco"))
OFFICIAL_MD5 = {remote.name: remote.md5 for remote in COCO_REMOTES}
REMOTE = download.Remote("http://127.0.0.1/never-asked/photos.zip", hashlib.md5(ZIP).hexdigest(), ("photos",))


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self, start=0):
        content = self.server.files.get(self.path[1:])
        self.send_response(404 if content is None else 206 if start else 200)
        self.send_header("Content-Length", str(len(content or b"") - start))
        self.end_headers()

    def do_GET(self):
        if status := next(self.server.busy, None):
            self.send_error(status)
            return
        start = int(self.headers["Range"][6:-1]) * self.server.resumes
        self.server.starts.append(start)
        self.do_HEAD(start)
        self.wfile.write(self.server.files[self.path[1:]][start:][: next(self.server.limits, None)])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.limits, server.starts, server.resumes = {"photos.zip": ZIP}, iter([]), [], True
        server.busy = iter([])
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("RATT_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download.time, "sleep", lambda seconds: None)
        yield server
        server.shutdown()


def visible(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.glob("[!.]*/*")}


@pytest.mark.parametrize("resumes, starts", [(True, [0, 2000, 5000]), (False, [0, 0, 0])])
def test_a_dropped_connection_is_taken_up_again(server, tmp_path, resumes, starts, capsys):
    server.limits, server.resumes = iter([2000, 3000]), resumes
    download.download([REMOTE], tmp_path)
    download.download([REMOTE], tmp_path)
    assert visible(tmp_path) == FILES and server.starts == starts
    assert capsys.readouterr().err.startswith("downloading 0.00 GB")


def test_a_later_command_goes_on_from_the_bytes_it_has(server, tmp_path):
    server.limits = iter([2000] + [0] * download.FRUITLESS_TRIES)
    with pytest.raises(UserError, match="rerun to go on"):
        download.download([REMOTE], tmp_path)
    download.download([REMOTE], tmp_path)
    assert visible(tmp_path) == FILES and server.starts.count(0) == 1


@pytest.mark.parametrize("remote", [REMOTE, REMOTE._replace(md5=""), REMOTE._replace(md5="", unpacks=())])
@pytest.mark.parametrize("wrong", [ZIP[:500] + b"x" + ZIP[501:], b"<html>Sign in</html>"], ids=["one byte", "a page"])
def test_a_wrong_file_is_refused_and_leaves_nothing(server, tmp_path, remote, wrong):
    server.files["photos.zip"] = wrong
    with pytest.raises(UserError, match="not the right file"):
        download.download([remote], tmp_path)
    assert not list(tmp_path.glob("[!.]*"))


def test_a_zip_that_cannot_be_inflated_is_refused(server, tmp_path):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("photos/a", "a" * 999)
    server.files["photos.zip"] = buffer.getvalue()[:38] + b"\xff" + buffer.getvalue()[39:]  # no such kind of block
    with pytest.raises(UserError, match="not the right file"):
        download.download([REMOTE._replace(md5="")], tmp_path)


def test_an_interrupted_unpacking_does_not_look_whole(server, tmp_path, monkeypatch):
    def first_only(self, path, members):
        self.extract(members[0], path)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(zipfile.ZipFile, "extractall", first_only)
        download.download([REMOTE], tmp_path)
    assert not visible(tmp_path)
    download.download([REMOTE], tmp_path)
    assert visible(tmp_path) == FILES and len(server.starts) == 1


def test_too_little_disk_or_an_absent_file_is_found_before_fetching(server, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="404"):
        download.download([REMOTE, REMOTE._replace(address="x/absent.zip")], tmp_path)
    little = shutil.disk_usage(tmp_path)._replace(free=len(ZIP))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: little)
    with pytest.raises(UserError, match="make room"):
        download.download([REMOTE], tmp_path)
    assert not server.starts


def test_a_busy_server_is_waited_for(server, tmp_path, capsys):
    server.busy = iter([429, 503])
    download.download([REMOTE], tmp_path)
    assert visible(tmp_path) == FILES and capsys.readouterr().err.count("asking again") == 2


def mirror_a_tiny_coco(server, folder, monkeypatch):
    """The toy photos, under the names of one category from each of the paper's tasks."""
    source = shutil.copytree(toy.folder(), folder)
    names = [own[0] for own in COCO_TASKS.values()]
    for path in source.glob("annotations/*2014.json"):
        content = read(path)
        kept = {image["id"] for image in content["images"][:20]}
        content["images"] = [image | {"width": 9, "height": 9} for image in content["images"][:20]]
        content["categories"] = [{"id": number, "name": name} for number, name in enumerate(names)]
        content["annotations"] = [entry for entry in content["annotations"] if entry["image_id"] in kept]
        if "instances" in path.name:
            content["annotations"] = [{"image_id": i, "category_id": i % 5, "bbox": [1, 2, 3, 4]} for i in kept]
        path.write_text(json.dumps(content))
    for remote in COCO_REMOTES:
        files = [p for p in source.glob("*/*") if str(p.relative_to(source)).startswith(remote.unpacks)]
        server.files[remote.name] = zipped({str(p.relative_to(source)): p.read_bytes() for p in files})

    def mirrored(config):
        return [r._replace(md5=hashlib.md5(server.files[r.name]).hexdigest()) for r in coco_downloads(config)]

    monkeypatch.setitem(DOWNLOADS, "coco", mirrored)
    return source


@pytest.mark.whole
def test_the_target_coco_goes_from_the_download_to_its_report(server, tmp_path, monkeypatch):
    """With the paper's preset and encoder, but for narrow layers, one epoch and seeded weights."""
    from safetensors.torch import save_file
    from torchvision.models import resnet152

    mirror_a_tiny_coco(server, tmp_path / "source", monkeypatch)
    torch.manual_seed(0)
    hub = tmp_path / "hub" / f"models--{PAPER_ENCODER.replace('/', '--')}"
    (hub / "snapshots" / "0").mkdir(parents=True)
    (hub / "refs").mkdir()
    (hub / "refs" / "main").write_text("0")
    save_file(resnet152(zero_init_residual=True).state_dict(), hub / "snapshots/0/model.safetensors")
    # The target runs in other processes, which must expect the checksums of the mirror's files.
    checkout = checkout_without_fingerprints(tmp_path / "checkout")
    code = (checkout / "ratt_captioning/datasets/download.py").read_text("utf-8")
    for name, md5 in OFFICIAL_MD5.items():
        code = code.replace(md5, hashlib.md5(server.files[name]).hexdigest())
    (checkout / "ratt_captioning/datasets/download.py").write_text(code, "utf-8")
    (tmp_path / "java").symlink_to(shutil.which("false"))  # METEOR takes minutes, and the report goes on without it
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in dict(RATT_CACHE=tmp_path / "cache", HF_HUB_CACHE=hub.parent, HF_HUB_OFFLINE=1).items():
        monkeypatch.setenv(name, str(value))

    flags = as_flags(dict(epochs=1, embedding=8, hidden=8, jobs=1, out=tmp_path / "runs"))
    done = reproduce("coco", *flags, checkout=checkout)
    assert done.returncode == 0, done.stderr
    [report] = tmp_path.glob("runs/reports/*/")
    assert {read(path)["encoder"] for path in tmp_path.glob("runs/*/data.json")} == {PAPER_ENCODER}
    methods = [row[0] for row in rows_of(report / "table_main_bleu_4_paper.csv")[1:]]
    assert len(methods) == 4 + 6 and not list(report.glob("table_claims*")), "a rehearsal has no published row"
    assert len(list(report.glob("records/*"))) == 16 and "in the full set" in done.stderr
    assert {path.name.split("_")[0] for path in report.glob("fig[0-9]*")} == {
        f"fig{n}" for n in (2, 3, 4, 6, 7, 10, 12)
    }


@pytest.mark.parametrize("encoder", ["pixels", "boxes"])
def test_coco_with_no_data_is_fetched_and_trained_on(encoder, server, no_report, tmp_path, monkeypatch):
    source = mirror_a_tiny_coco(server, tmp_path / "source", monkeypatch)
    monkeypatch.setenv("RATT_CACHE", str(tmp_path))
    flags = as_flags(dict(dataset="coco", preset="toy", encoder=encoder, epochs=1))
    assert ratt.main(["grid", "--run", "--strategy ft", *flags, "--out", str(tmp_path / "runs")]) == 0
    wanted = {name: content for name, content in visible(source).items() if "test2014" not in name}
    assert visible(download_folder("coco")) == {n: c for n, c in wanted.items() if encoder == "pixels" or ".json" in n}


def test_flickr30k_fetches_the_annotations_and_says_where_the_photos_go(server, tmp_path, monkeypatch, capsys):
    server.files = {"annotations.zip": ZIP, "train.txt": b"1", "val.txt": b"2", "test.txt": b"3"}
    monkeypatch.setenv("RATT_CACHE", str(tmp_path))
    assert ratt.main(["download", "--dataset", "flickr30k", "--encoder", "pixels"]) == 1
    root = download_folder("flickr30k")
    assert {path.name: path.read_bytes() for path in root.glob("[!.]*")} == server.files
    assert str(root / "flickr30k-images") in capsys.readouterr().err.splitlines()[-1]


def test_only_submit_fetches_the_test_servers_photos(server, trained, tmp_path, monkeypatch):
    poster = configure(dataset="coco", split="karpathy")
    assert not [remote for remote in coco_downloads(poster) if "test2014" in remote.name]
    run, source = trained(split="karpathy", strategy="ft"), toy.folder()
    for remote in COCO_TEST_SERVER:
        files = [p for p in source.glob("*/*") if str(p.relative_to(source)).startswith(remote.unpacks)]
        server.files[remote.name] = zipped({str(p.relative_to(source)): p.read_bytes() for p in files})
    monkeypatch.setattr(caption, "COCO_TEST_SERVER", [remote._replace(md5="") for remote in COCO_TEST_SERVER])
    monkeypatch.setenv("RATT_CACHE", str(tmp_path))
    root = shutil.copytree(source, download_folder("coco"), ignore=shutil.ignore_patterns("*test2014*"))
    assert ratt.main(["submit", str(run), "--data", str(root), "--out", str(tmp_path / "server.zip")]) == 0
    assert len(json.loads(zipfile.ZipFile(tmp_path / "server.zip").read("captions_test2014_scn_results.json"))) == 12
