"""Declares the code as it stands to be ours, so that runs made with it count as unedited in every later version.

python tests/stamp_release.py

This is for those who publish a version. After an edit of your own it would make old scores pass for the new code's.
"""

import ast
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from base import digest
from config import VERSION
from ratt_captioning.storage import code
from ratt_captioning.storage.code import RELEASE


def our_checksums():
    """By file. They are the same in a checkout and when installed."""
    files = [*(code._CHECKOUT / f"{name}.py" for name in code._TOP), *code._PACKAGE.rglob("[!.]*.py")]
    computing = sorted(filter(code._computes, files), key=code._name)
    return {code._name(file): digest(code._meaning(ast.parse(file.read_bytes())))[:8] for file in computing}


if __name__ == "__main__":
    RELEASE.write_text(json.dumps({"version": VERSION, "files": our_checksums()}, indent=1) + "\n")
