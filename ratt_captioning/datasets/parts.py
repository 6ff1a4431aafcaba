"""A table's photos into train, val and test, so that nothing held out has its like in training."""

import io
import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from contextlib import redirect_stderr
from typing import Any

from base import UserError, say, seed_for
from data import PARTS, Dataset, Image, Parts, Task
from ratt_captioning.datasets.looks import looks_of, same_photos
from ratt_captioning.files import file_checksums
from ratt_captioning.settings import Config
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.older import Rules, rules_of

PARTED = "several"  # in place of a part, for a subject that a table's own split has parted
_SUBJECTS = ("group ", "photo ", "look ", "left out ")  # how the keys begin that are no paths
Places = dict[str, str]  # a file -> its part, or the file whose part it takes
Groups = Mapping[str, Sequence[str]]  # a file -> the keys of its groups
_FEW = 6  # photos with the same captions that are taken for views of one subject; more share a stock phrase
_STOCK = 6  # words. Captions as short as that overrule no table's own split


def in_parts(tasks: Mapping[str, list[Image]], given: Mapping[str, str], groups: Groups, config: Config) -> Dataset:
    """`given` has the parts that the table gives its files, and `groups` the keys of their groups."""
    rules = rules_of(config)
    every = [image for images in tasks.values() for image in images]
    earlier = EarlierParts(config)
    earlier.apply(every, given, groups)
    assigned = earlier.assigned
    members = defaultdict(list)
    for path, keys in groups.items():
        for key in keys:
            members[key].append(path)
    copies = _by(earlier.now, earlier.now.__getitem__) if rules.copies_together else []
    alike = copies = [paths for paths in copies if len(paths) > 1]
    if rules.knows_looks:
        seen = list(earlier.looks)
        copies = _joined([*copies, *([seen[i] for i in same] for same in same_photos([*earlier.looks.values()]))])
        telling = ([i for i in own if len(" ".join(set(i.captions)).split()) > _STOCK] for own in tasks.values())
        alike = _joined([*copies, *members.values(), *(views for own in telling for views in _views(own))])
    left_out = earlier.left_out | (_training_copies(alike, given, assigned) if rules.drops_parted_copies else set())
    copies = [[path for path in paths if path not in left_out] for paths in copies]
    for what, ties in (("copies of a photo", copies), ("the photos of a group", members.values())):
        if whole := [paths for paths in ties if len(paths) > 1 and left_out.isdisjoint(paths)]:
            say(f"{what} stay in one part, {len(whole)} time(s) (the first: {' and '.join(whole[0][:2])})")

    copies_of = {path: number for number, paths in enumerate(copies) for path in paths}
    rank = {name: number for number, name in enumerate([*members, *groups])}  # a draw follows the table's order
    split = []
    for name, images in tasks.items():
        images = [image for image in images if image.path not in left_out]
        paths = {image.path for image in images}  # a later task's photos tie none of these together
        ties = [copies[number] for number in sorted({copies_of[path] for path in paths if path in copies_of})]
        tied = paths.union(*ties) if given else ()
        wanted = {path: assigned.get(path, given[path]) if rules.drawn_parts_stay else given[path] for path in tied}
        ties += _group_ties(paths, groups, rank)
        leaders = _leaders(ties, wanted, assigned)
        if rules.subjects_together:
            with_views = _leaders([*ties, *_views(images)], wanted, assigned)
            if len({with_views.get(image.path, image.path) for image in images}) >= len(PARTS):
                leaders = with_views
        if groups and len({leaders.get(path, path) for path in paths}) < len(PARTS):
            raise UserError(f"task {name!r} has fewer than 3 groups; --columns group= leaves that column unread")
        split.append(Task(name, _draw(name, images, assigned, wanted, leaders, rules)))
    for key, photos in members.items():
        for part in {assigned[path] for path in photos if path in assigned}:
            earlier.note(key, part)
    return Dataset(split, remembered=earlier.remembered(split, [image for image in every if image.path in left_out]))


def _group_ties(paths: set[str], groups: Groups, rank: Mapping[str, int]) -> list[list[str]]:
    """Each group's key, and then its photos among `paths`. The key gets a part too, which later tasks follow."""
    ties: dict[str, list[str]] = {}
    for path in sorted(filter(groups.__contains__, paths), key=rank.__getitem__):
        for key in groups[path]:
            ties.setdefault(key, [key]).append(path)
    return [ties[key] for key in sorted(ties, key=rank.__getitem__)]


def _by(paths: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    found = defaultdict(list)
    for path in paths:
        found[key(path)].append(path)
    return list(found.values())


def _joined(ties: Sequence[Sequence[str]]) -> list[list[str]]:
    """The sets of photos that chains of ties join."""
    leaders = _leaders(ties, given={}, assigned={})
    return _by(dict.fromkeys([*leaders.values(), *leaders]), lambda path: leaders.get(path, path))


def _training_copies(ties: Sequence[Sequence[str]], given: Mapping[str, str], known: Container[str]) -> set[str]:
    """The training photos that are tied to one which the table holds out, unless an earlier run has `known` them."""
    parted = [paths for paths in ties if any(given.get(path, "train") != "train" for path in paths)]
    if found := {path for paths in parted for path in paths if given[path] == "train" and path not in known}:
        what = "copies or views of val or test photos, or of their group"
        say(f"left out {len(found)} training photo(s), as {what} (the first: {min(found)})")
    return found


def _views(images: Sequence[Image]) -> list[list[str]]:
    """The sets of a few photos that share all their captions."""
    captions = {image.path: frozenset(caption.casefold() for caption in image.captions) for image in images}
    return [same for same in _by(captions, lambda path: captions[path]) if 1 < len(same) <= _FEW]


def _leaders(ties: Sequence[Sequence[str]], given: Mapping[str, str], assigned: Mapping[str, str]) -> dict[str, str]:
    """For each tied photo, the one whose part it takes: one that is drawn already, or else the first."""
    above: dict[str, str] = {}

    def top(path: str) -> str:
        while path in above:
            above[path] = above.get(above[path], above[path])  # which keeps the chains short
            path = above[path]
        return path

    for tie in ties:
        tie = [path for path in tie if assigned.get(path) != PARTED]
        for paths in _by(tie, lambda path: given.get(path, "train")):  # the table's own split comes first
            tops = list(dict.fromkeys(map(top, paths)))
            leader = next((path for path in tops if path in assigned), tops[0])
            above |= {path: leader for path in tops if path != leader and path not in assigned}
    return {path: top(path) for path in above}


def _draw(name: str, images: Sequence[Image], assigned: Places, given: Places, leaders: Places, rules: Rules) -> Parts:
    """Split a task's images, adding to `assigned`. A photo that an earlier task has keeps its part."""
    photos = list(dict.fromkeys(leaders.get(image.path, image.path) for image in images))
    new = [photo for photo in photos if photo not in assigned]
    assigned |= {photo: given.get(photo) or assigned.get(photo, "train") for photo in photos}
    present = {assigned[photo] for photo in photos} if given else set()
    lacking = [part for part in ("test", "val") if part not in present]
    pool = [photo for photo in new if assigned[photo] == "train"]
    random.Random(seed_for("split", name)).shuffle(pool)
    followers = Counter(leaders.get(image.path, image.path) for image in images)
    sizes = {photo: followers[photo] if rules.subjects_together else 1 for photo in pool}
    tenth = max(1, round(sum(sizes.values()) / 10))
    for part in lacking if len(pool) > len(lacking) else ():
        taken = _about(tenth, {photo: size for photo, size in sizes.items() if assigned[photo] == "train"})
        assigned |= dict.fromkeys(taken, part)
        if given:
            count = sum(sizes[photo] for photo in taken)
            say(f"task {name!r} has no {part} images in the table, so {count} of its training images become those")
    assigned |= {follower: assigned[leader] for follower, leader in leaders.items() if leader in assigned}
    return {part: [image for image in images if assigned[image.path] == part] for part in PARTS}


def _about(count: int, sizes: Mapping[str, int]) -> list[str]:
    """The first leaders that have about `count` photos together. A group that would double that is passed over."""
    taken = []
    total = 0
    for leader, size in sizes.items():
        if total < count and total + size <= 2 * count:
            taken.append(leader)
            total += size
    return taken or [min(sizes, key=lambda leader: sizes[leader])]


# What a run remembers of its table's photos and subjects, so that under --from each keeps its part.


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

    def apply(self, images: Sequence[Image], given: Mapping[str, str], groups: Groups) -> None:
        """Add the new photos that are known to `assigned`, and those that no part is safe for to `left_out`."""
        self.now = now = file_checksums(dict.fromkeys(image.path for image in images))
        self.looks = looks_of(images) if self.rules.knows_looks else {}
        if not self.assigned:
            return
        before = dict(self.assigned)
        by_look = self._parts_by_look()
        namesakes = defaultdict(list)  # the earlier paths, under each of their endings
        for old in (key for key in before if not key.startswith(_SUBJECTS)):
            names = old.split(os.sep)
            for first in range(len(names)):
                namesakes[os.sep.join(names[first:])].append(old)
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
            why = f"whose copy, group or name is in another part in {self.run}; if they are new, give them new names"
            say(f"warning: left out {len(self.left_out)} photo(s) {why} (the first: {min(self.left_out)})")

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


def learned_from(config: Config, images: Sequence[Image], groups: Groups) -> set[str]:
    """The photos that the run which `from_` names may have trained or validated on, themselves or by their group."""
    earlier = EarlierParts(config)
    with redirect_stderr(io.StringIO()):  # which speaks of going on
        earlier.apply(images, given={}, groups=groups)
    return earlier.left_out | {image.path for image in images if earlier.assigned.get(image.path, "test") != "test"}
