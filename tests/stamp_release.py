"""Declares the code as it stands to be ours, so that runs made with it count as unedited in every later version.

python tests/stamp_release.py

This is for those who publish a version. After an edit of your own it would make old scores pass for the new code's.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from config import VERSION
from ratt_captioning.storage.code import RELEASE, our_checksums

if __name__ == "__main__":
    RELEASE.write_text(json.dumps({"version": VERSION, "files": our_checksums()}, indent=1) + "\n")
