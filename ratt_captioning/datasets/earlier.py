"""What a run remembers of its table's photos and subjects, so that under --from each keeps its part."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from typing import Any

from base import say
from data import Image, Task
from ratt_captioning.datasets.looks import looks_of, same_photos
from ratt_captioning.files import file_checksums
from ratt_captioning.settings import Config
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.older import rules_of

PARTED = "several"  # in place of a part, for a subject that a table's own split has parted
_SUBJECTS = ("group ", "photo ", "look ", "left out ")  # how the keys begin that are no paths


def group_key(name: str) -> str:
    """P1 and p1 are one subject, and so are 1, 01 and 1.0, which spreadsheets make of one another."""
    return "group " + re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", name.casefold())


class EarlierParts:
    """The parts that the run which --from names gives to a new table's photos.

    `assigned` has the part of each path, and under further keys that of each group, file's content and look.
    """

    def __init__(self, config: Config) -> None:
        stored: Mapping[str, Any] = RunFolder(config.from_).read("data.json") if config.from_ else defaultdict(dict)
        self.run = config.from_
        self.rules = rules_of(config)
        self.assigned: dict[str, str] = {}
        for key, part in (stored["drawn"] | stored["subjects"]).items():
            is_group = key.startswith("group ") and self.rules.follows_subjects
            self.note(group_key(key.removeprefix("group ")) if is_group else key, part)
        self.left_out: set[str] = set()
        # Of what an earlier version did not record, the files that are now in those places tell.
        unrecorded = file_checksums(path for path in stored["drawn"] if path not in stored["checksums"])
        self.checksums: dict[str, str] = unrecorded | stored["checksums"]
        self.assigned |= {f"photo {checksum}": self.assigned[path] for path, checksum in unrecorded.items()}
        if self.rules.knows_looks and not any(key.startswith("look ") for key in stored["subjects"]):
            for path, look in looks_of([Image(path, path) for path in stored["drawn"]]).items():
                self.note(f"look {look}", self.assigned[path])

    def note(self, key: str, part: str) -> None:
        self.assigned[key] = part if self.assigned.get(key, part) == part else PARTED

    def apply(self, images: Sequence[Image], given: Mapping[str, str], groups: Mapping[str, Sequence[str]]) -> None:
        """Add the new photos that are known to `assigned`, and those that no part is safe for to `left_out`."""
        self.now = now = file_checksums(dict.fromkeys(image.path for image in images))
        self.looks = looks_of(images) if self.rules.knows_looks else {}
        if not self.assigned:
            return
        before = dict(self.assigned)
        by_look = self._parts_by_look()
        namesakes = defaultdict(list)  # the earlier paths, under each of their endings
        for old in (key for key in before if not key.startswith(_SUBJECTS)):
            for ending in _endings(old):
                namesakes[ending].append(old)
        for image in images:
            path = image.path
            # Where either content is unknown, a photo may be an earlier one in the same place below its folder.
            named_alike = dict.fromkeys(namesakes[path] + namesakes[os.path.normpath(str(image.id))])
            possible = [old for old in named_alike if not (path in now and old in self.checksums)]
            of_groups = {before[key] for key in groups.get(path, ()) if key in before}
            subjects = (of_groups | by_look[path]) - {PARTED}
            parts = subjects | {before[old] for old in possible}
            only_its_name_objects = parts and not subjects and given.get(path) not in (None, *parts)
            self.assigned.pop(path, None)
            if path in possible or (path in before and now.get(path) == self.checksums.get(path)):
                self.assigned[path] = before[path]
            elif f"left out {image.id} {now.get(path)}" in before:
                self.left_out.add(path)
            elif part := before.get(f"photo {now.get(path)}"):
                self.assigned[path] = part
            elif not self.rules.follows_subjects:
                if possible:
                    self.assigned[path] = before[possible[0]]
            elif len(parts) > 1 or only_its_name_objects or PARTED in by_look[path]:
                self.left_out.add(path)
            elif parts or (not given and PARTED in of_groups):
                self.assigned[path] = min(parts, default="train")
        self._tell(given)

    def _parts_by_look(self) -> dict[str, set[str]]:
        """For each new photo, the parts of the earlier ones that it is a copy or a crop of."""
        old = [key for key in self.assigned if key.startswith("look ")]
        paths = list(self.looks)
        found: dict[str, set[str]] = defaultdict(set)
        for places in same_photos([*self.looks.values(), *(key.removeprefix("look ") for key in old)]):
            parts = {self.assigned[old[place - len(paths)]] for place in places if place >= len(paths)}
            for place in (place for place in places if place < len(paths)):
                found[paths[place]] |= parts
        return found

    def _tell(self, given: Mapping[str, str]) -> None:
        if moved := [photo for photo, part in given.items() if self.assigned.get(photo, part) != part]:
            first = f"{moved[0]}, {self.assigned[moved[0]]} there and {given[moved[0]]} here"
            count = f"{len(moved)} photo(s) are in other parts than in {self.run}, themselves or by their group"
            outcome = "and keep the earlier ones" if self.rules.drawn_parts_stay else "which inflates scores"
            say(f"warning: {count}, {outcome} (the first: {first})")
        if self.left_out:
            say(
                f"warning: left out {len(self.left_out)} photo(s) whose copy, group or name is in another part in "
                f"{self.run}; if they are new, give them new names (the first: {min(self.left_out)})"
            )

    def remembered(self, tasks: Sequence[Task], left_out: Sequence[Image]) -> dict[str, Any]:
        """For data.json. A photo is remembered by its content too, as files are moved and their names used again."""
        paths = [image.path for task in tasks for images in task.parts.values() for image in images]
        checksums = {path: self.now[path] for path in paths if path in self.now}
        for path in filter(self.looks.__contains__, paths):
            self.note(f"look {self.looks[path]}", self.assigned[path])
        subjects = {f"photo {checksum}": self.assigned[path] for path, checksum in checksums.items()}
        subjects |= {f"left out {image.id} {self.now.get(image.path)}": "" for image in left_out}
        subjects |= {key: part for key, part in self.assigned.items() if key.startswith(_SUBJECTS)}
        drawn = {path: part for path, part in self.assigned.items() if path not in subjects}
        return {"drawn": drawn, "subjects": subjects, "checksums": self.checksums | checksums}


def _endings(path: str) -> list[str]:
    names = path.split(os.sep)
    return [os.sep.join(names[first:]) for first in range(len(names))]


def learned_from(config: Config, images: Sequence[Image], groups: Mapping[str, Sequence[str]]) -> set[str]:
    """The photos that the run which `from_` names may have trained or validated on, themselves or by their group."""
    earlier = EarlierParts(config)
    with redirect_stderr(io.StringIO()):  # which speaks of going on
        earlier.apply(images, given={}, groups=groups)
    return earlier.left_out | {image.path for image in images if earlier.assigned.get(image.path, "test") != "test"}
