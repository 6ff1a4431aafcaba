"""The cache is only a saving, and a file that cannot be written is named."""

import errno
import os
import re

import pytest
from helpers import QUICK, toy_rows, write_table

import ratt
from base import UserError
from ratt_captioning import files


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("obstacle", ["cannot be made", "is full"])
def test_photos_are_captioned_and_trained_on_though_the_cache(obstacle, trained, tmp_path, monkeypatch, capsys):
    rows = toy_rows(["blocks"], 40)
    photos = sorted({image for image, _, _ in rows})
    expected = ratt.load(trained()).caption(photos)
    monkeypatch.setenv("RATT_CACHE", str(tmp_path / "cache"))
    if obstacle == "cannot be made":  # root may write in a read-only folder, but not below a file
        (tmp_path / "cache").touch()
    else:
        replace = os.replace
        monkeypatch.setattr(os, "replace", lambda a, b: (full_disk if "/cache/" in str(b) else replace)(a, b))
    assert ratt.load(trained()).caption(photos) == expected
    table = write_table(tmp_path / "t.csv", rows)
    assert ratt.fit(tmp_path / "run", **QUICK, data=table, encoder="pixels")["after"] == ["blocks"]
    assert capsys.readouterr().err.count("cannot write to the cache") == 1
    assert not list(tmp_path.glob("cache/features/*/*.npz"))


def test_the_toy_data_is_drawn_elsewhere_if_the_cache_cannot_take_it(tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    monkeypatch.setenv("RATT_CACHE", str(tmp_path / "cache"))
    assert len(ratt.fit(tmp_path / "run", **QUICK | dict(epochs=1))["after"]) == 3


def test_a_full_disk_is_reported_with_the_path_and_leaves_the_old_content(tmp_path, monkeypatch):
    files.write_whole(tmp_path / "x", b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(UserError, match=re.escape(f"cannot write {tmp_path / 'x'}: No space left")):
        files.write_whole(tmp_path / "x", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("damage", [b"", b'{"cut": '])
def test_a_damaged_file_of_the_cache_is_made_again(damage, tmp_path):
    (tmp_path / "x").write_bytes(damage)
    assert files.cached(tmp_path / "x", lambda: [1], files.write_json, files.read_json) == [1]
    assert files.cached(tmp_path / "x", lambda: [2], files.write_json, files.read_json) == [1]
