"""Builds the wheel. The seven files go into the package, which may claim neither `data` nor `evaluate`.

hatchling runs this, and the wheel does not hold it.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "ratt_captioning"
TOP = ("ratt", "config", "data", "models", "strategies", "train", "evaluate")


def packaged(source: str) -> str:
    """`from models import` and `import models` then name the package's own copy."""
    names = "|".join(TOP)
    source = re.sub(rf"(?m)^( *)from ({names}) import ", rf"\1from {PACKAGE}.\2 import ", source)
    return re.sub(rf"(?m)^( *)import ({names})$", rf"\1from {PACKAGE} import \2", source)


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.copies = tempfile.TemporaryDirectory()
        if version == "editable":  # which uses the checkout as it is
            return
        root = Path(self.root)
        places = {root / f"{name}.py": Path(f"{name}.py") for name in TOP}
        places |= {path: path.relative_to(root / PACKAGE) for path in (root / PACKAGE).rglob("*.py")}
        del places[root / PACKAGE / Path(__file__).name]
        for source, place in places.items():
            copy = Path(self.copies.name, place)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(packaged(source.read_text("utf-8")), "utf-8")
        build_data["force_include"][self.copies.name] = PACKAGE
        build_data["force_include"][str(root / "inputs")] = f"{PACKAGE}/inputs"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.copies.cleanup()
