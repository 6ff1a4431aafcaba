"""A table's photos into train, val and test, so that nothing held out has its like in training."""

import os
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from config import Config
from ratt_captioning.datasets.tasks import PARTS, Dataset, Image, Parts, Task
from ratt_captioning.errors import UserError, say
from ratt_captioning.files import file_checksum, seed_for
from ratt_captioning.rules import Rules
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.older import rules_of

_FEW = 6  # photos with the same captions that are taken for views of one subject; more share a stock phrase


def in_parts(
    tasks: Mapping[str, list[Image]], given: Mapping[str, str], groups: Mapping[str, str], config: Config
) -> Dataset:
    """`given` has the parts that the table gives its files, and `groups` their groups."""
    rules = rules_of(config)
    every = [image for images in tasks.values() for image in images]
    drawn = _earlier_parts(config, every)
    if crossing := [photo for photo, part in given.items() if drawn.get(photo, part) != part]:
        first = f"{crossing[0]}, {drawn[crossing[0]]} there and {given[crossing[0]]} here"
        count = f"{len(crossing)} photo(s) are in other parts than in {config.from_}"
        outcome = "and keep the earlier ones" if rules.drawn_parts_stay else "which inflates scores"
        say(f"warning: {count}, {outcome} (the first: {first})")
    copies = _copies(every) if rules.copies_together else []
    left_out = _training_copies(copies, given) - drawn.keys() if rules.drops_parted_copies else set()
    copies = [[path for path in paths if path not in left_out] for paths in copies]
    by_group = _by(groups, lambda path: groups[path])
    _tell_of(copies, "copies of a photo", given)
    _tell_of(by_group, "the photos of a group", given)

    split = []
    for name, images in tasks.items():
        images = [image for image in images if image.path not in left_out]
        if rules.drawn_parts_stay:
            given = {path: drawn.get(path, part) for path, part in given.items()}
        own = {image.path for image in images}  # a later task's photos tie none of these together
        named = [[f"group {groups[paths[0]]}", *(path for path in paths if path in own)] for paths in by_group]
        ties = [*copies, *(tie for tie in named if len(tie) > 1)]  # a group's name is drawn too, for --from
        leaders = _leaders(ties, given, drawn)
        if rules.subjects_together:
            with_views = _leaders([*ties, *_views(images)], given, drawn)
            if len({with_views.get(image.path, image.path) for image in images}) >= len(PARTS):
                leaders = with_views
        if groups and len({leaders.get(path, path) for path in own}) < len(PARTS):
            raise UserError(
                f"task {name!r} has fewer than 3 groups; to leave that column unread, give --columns group="
            )
        split.append(Task(name, _draw(name, images, drawn, given, leaders, rules)))
    return Dataset(split, drawn=drawn)


def _by(paths: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    found = defaultdict(list)
    for path in paths:
        found[key(path)].append(path)
    return list(found.values())


def _copies(images: Sequence[Image]) -> list[list[str]]:
    """The sets of byte-equal files."""
    paths = [path for path in dict.fromkeys(i.path for i in images) if os.path.isfile(path) and os.path.getsize(path)]
    alike = [path for same in _by(paths, os.path.getsize) if len(same) > 1 for path in same]
    return [same for same in _by(alike, file_checksum) if len(same) > 1]


def _training_copies(copies: Sequence[Sequence[str]], given: Mapping[str, str]) -> set[str]:
    """The training photos whose copy the table holds out."""
    parted = [paths for paths in copies if any(given.get(path, "train") != "train" for path in paths)]
    found = {path for paths in parted for path in paths if given[path] == "train"}
    if found:
        say(f"left out {len(found)} training photo(s), as copies of val or test photos (the first: {min(found)})")
    return found


def _views(images: Sequence[Image]) -> list[list[str]]:
    """The sets of a few photos that share all their captions."""
    captions = {image.path: frozenset(caption.casefold() for caption in image.captions) for image in images}
    return [same for same in _by(captions, lambda path: captions[path]) if 1 < len(same) <= _FEW]


def _tell_of(ties: Sequence[Sequence[str]], what: str, given: Mapping[str, str]) -> None:
    parted = [paths for paths in ties if len({given.get(path) for path in paths}) > 1]
    if parted:
        first = " and ".join(f"{path} in {given[path]}" for path in parted[0])
        say(f"warning: the table's split parts {what} {len(parted)} time(s), which inflates scores ({first})")
    if whole := [paths for paths in ties if len(paths) > 1 and paths not in parted]:
        say(f"{what} stay in one part, {len(whole)} time(s) (the first: {' and '.join(whole[0][:2])})")


def _leaders(ties: Sequence[Sequence[str]], given: Mapping[str, str], drawn: Mapping[str, str]) -> dict[str, str]:
    """For each tied photo, the one whose part it takes: one that is drawn already, or else the first."""
    above: dict[str, str] = {}

    def top(path: str) -> str:
        while path in above:
            path = above[path]
        return path

    for tie in ties:
        for paths in _by(tie, lambda path: given.get(path, "train")):  # the table's own split comes first
            tops = list(dict.fromkeys(map(top, paths)))
            leader = next((path for path in tops if path in drawn), tops[0])
            above |= {path: leader for path in tops if path != leader and path not in drawn}
    return {path: top(path) for path in above}


def _earlier_parts(config: Config, images: Sequence[Image]) -> dict[str, str]:
    """Path -> part, for the photos of the run that --from names, and for their copies among `images`.

    A copy has the same content or, where one of the two files is not there, the same place below its folder.
    """
    if not config.from_:
        return {}
    drawn: dict[str, str] = RunFolder(config.from_).read("data.json")["drawn"]
    by_content = {file_checksum(path): part for path, part in drawn.items() if os.path.isfile(path)}
    by_name = defaultdict(list)
    for path in drawn:
        by_name[os.path.basename(path)].append(path)
    copies = {}
    for image in (image for image in images if drawn and image.path not in drawn):
        is_here = os.path.isfile(image.path)
        place = os.sep + os.path.normpath(str(image.id))
        namesakes = [old for old in by_name[os.path.basename(image.path)] if old.endswith(place)]
        unchecked = [old for old in namesakes if not (is_here and os.path.isfile(old))]
        if is_here and (part := by_content.get(file_checksum(image.path))):
            copies[image.path] = part
        elif unchecked:
            copies[image.path] = drawn[unchecked[0]]
    return drawn | copies


def _draw(
    name: str,
    images: Sequence[Image],
    drawn: dict[str, str],
    given: Mapping[str, str],
    leaders: Mapping[str, str],
    rules: Rules,
) -> Parts:
    """Split a task's images, adding to `drawn`. A photo that an earlier task has keeps its part."""
    photos = list(dict.fromkeys(leaders.get(image.path, image.path) for image in images))
    new = [photo for photo in photos if photo not in drawn]
    drawn |= {photo: given.get(photo) or drawn.get(photo, "train") for photo in photos}
    present = {drawn[photo] for photo in photos} if given else set()
    lacking = [part for part in ("test", "val") if part not in present]
    pool = [photo for photo in new if drawn[photo] == "train"]
    random.Random(seed_for("split", name)).shuffle(pool)
    followers = Counter(leaders.get(image.path, image.path) for image in images)
    sizes = {photo: followers[photo] if rules.subjects_together else 1 for photo in pool}
    tenth = max(1, round(sum(sizes.values()) / 10))
    for part in lacking if len(pool) > len(lacking) else ():
        taken = _about(tenth, {photo: size for photo, size in sizes.items() if drawn[photo] == "train"})
        drawn |= dict.fromkeys(taken, part)
        if given:
            count = sum(sizes[photo] for photo in taken)
            say(f"task {name!r} has no {part} images in the table, so {count} of its training images become those")
    drawn |= {follower: drawn[leader] for follower, leader in leaders.items() if leader in drawn}
    return {part: [image for image in images if drawn[image.path] == part] for part in PARTS}


def _about(count: int, sizes: Mapping[str, int]) -> list[str]:
    """The first leaders that have about `count` photos together. A group that would double that is passed over."""
    taken = []
    total = 0
    for leader, size in sizes.items():
        if total < count and total + size <= 2 * count:
            taken.append(leader)
            total += size
    return taken or [min(sizes, key=lambda leader: sizes[leader])]
