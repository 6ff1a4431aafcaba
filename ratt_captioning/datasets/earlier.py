"""What a run remembers of its table's photos and subjects, so that under --from each keeps its part."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from base import say
from data import PARTS, Dataset, Image
from ratt_captioning.files import file_checksums
from ratt_captioning.settings import Config
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.older import rules_of

PARTED = "several"  # in place of a part, for a group that a table's own split has parted


def group_key(name: str) -> str:
    """P1 and p1 are one subject, and so are 1, 01 and 1.0, which spreadsheets make of one another."""
    return "group " + re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", name.casefold())


def _checksums(paths: Iterable[str]) -> dict[str, str]:
    """Of those files that are there, and not empty."""
    present = [path for path in paths if os.path.isfile(path) and os.path.getsize(path) and os.access(path, os.R_OK)]
    return dict(zip(present, file_checksums(present), strict=True)) if present else {}


def remembered(dataset: Dataset) -> dict[str, Any]:
    """For data.json. A photo is remembered by its content too, since files are moved and their names used again."""
    assigned = dataset.remembered.get("assigned", {})
    checksums: dict[str, str] = {}
    for task in dataset.tasks if assigned else ():
        checksums |= _checksums(image.path for part in PARTS for image in task.parts[part])
    by_content = {f"photo {checksum}": assigned[path] for path, checksum in checksums.items()}
    subjects = {key: part for key, part in assigned.items() if key.startswith(("group ", "photo "))}
    drawn = {path: part for path, part in assigned.items() if path not in subjects}
    return {
        "drawn": drawn,
        "subjects": by_content | subjects,
        "checksums": dataset.remembered.get("checksums", {}) | checksums,
    }


class EarlierParts:
    """The parts that the run which --from names gives to a new table's photos."""

    def __init__(self, config: Config) -> None:
        stored: Mapping[str, Any] = RunFolder(config.from_).read("data.json") if config.from_ else defaultdict(dict)
        self.run = config.from_
        self.rules = rules_of(config)
        self.assigned: dict[str, str] = stored["drawn"] | stored["subjects"]
        self.left_out: set[str] = set()
        unrecorded = _checksums(path for path in self.assigned if path not in stored["checksums"])
        self.checksums: dict[str, str] = unrecorded | stored["checksums"]
        self.assigned |= {f"photo {checksum}": self.assigned[path] for path, checksum in unrecorded.items()}
        if self.rules.follows_subjects:
            groups = {key: part for key, part in self.assigned.items() if key.startswith("group ")}
            self.assigned = {key: part for key, part in self.assigned.items() if key not in groups}
            for key, part in groups.items():
                note_group(self.assigned, group_key(key.removeprefix("group ")), part)

    def apply(self, images: Sequence[Image], given: Mapping[str, str], groups: Mapping[str, Sequence[str]]) -> None:
        """Add the new photos that are known to `assigned`, and those that no part is safe for to `left_out`."""
        if not self.assigned:
            return
        before = dict(self.assigned)
        now = _checksums(dict.fromkeys(image.path for image in images))
        by_name = defaultdict(list)
        for path in before:
            by_name[os.path.basename(path)].append(path)
        for image in images:
            path = image.path
            # Where either content is unknown, a photo may be an earlier one in the same place below its folder.
            place = os.sep + os.path.normpath(str(image.id))
            namesakes = [old for old in by_name[os.path.basename(path)] if old == path or old.endswith(place)]
            possible = [old for old in namesakes if not (path in now and old in self.checksums)]
            subjects = {before.get(key, PARTED) for key in groups.get(path, ())} - {PARTED}
            parts = subjects | {before[old] for old in possible}
            only_its_name_objects = parts and not subjects and given.get(path) not in (None, *parts)
            self.assigned.pop(path, None)
            if path in possible or (path in before and now.get(path) == self.checksums.get(path)):
                self.assigned[path] = before[path]
            elif part := before.get(f"photo {now.get(path)}"):
                self.assigned[path] = part
            elif not self.rules.follows_subjects:
                if possible:
                    self.assigned[path] = before[possible[0]]
            elif len(parts) > 1 or only_its_name_objects:
                self.left_out.add(path)
            elif parts:
                self.assigned[path] = parts.pop()
            elif not given and any(before.get(key) == PARTED for key in groups.get(path, ())):
                self.assigned[path] = "train"
        self._tell(given)

    def _tell(self, given: Mapping[str, str]) -> None:
        if moved := [photo for photo, part in given.items() if self.assigned.get(photo, part) != part]:
            first = f"{moved[0]}, {self.assigned[moved[0]]} there and {given[moved[0]]} here"
            count = f"{len(moved)} photo(s) are in other parts than in {self.run}, themselves or by their group"
            outcome = "and keep the earlier ones" if self.rules.drawn_parts_stay else "which inflates scores"
            say(f"warning: {count}, {outcome} (the first: {first})")
        if self.left_out:
            say(
                f"warning: left out {len(self.left_out)} photo(s) whose group or name is in another part in "
                f"{self.run}; if they are new, give them new names (the first: {min(self.left_out)})"
            )


def trained_on(config: Config, images: Sequence[Image], groups: Mapping[str, Sequence[str]]) -> set[str]:
    """The paths of those photos that the run which `from_` names may have trained on, themselves or by their group."""
    earlier = EarlierParts(config)
    earlier.apply(images, given={}, groups=groups)
    return earlier.left_out | {image.path for image in images if earlier.assigned.get(image.path) == "train"}


def note_group(assigned: dict[str, str], key: str, part: str) -> None:
    assigned[key] = part if assigned.get(key, part) == part else PARTED
