"""A table's photos into train, val and test, so that nothing held out has its like in training."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence

from base import UserError, say, seed_for
from data import PARTS, Dataset, Image, Parts, Task
from ratt_captioning.datasets.earlier import PARTED, EarlierParts
from ratt_captioning.datasets.looks import same_photos
from ratt_captioning.settings import Config
from ratt_captioning.storage.older import Rules, rules_of

_FEW = 6  # photos with the same captions that are taken for views of one subject; more share a stock phrase
_STOCK = 6  # words. Captions as short as that overrule no table's own split


def in_parts(
    tasks: Mapping[str, list[Image]], given: Mapping[str, str], groups: Mapping[str, Sequence[str]], config: Config
) -> Dataset:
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
            raise UserError(
                f"task {name!r} has fewer than 3 groups; to leave that column unread, give --columns group="
            )
        split.append(Task(name, _draw(name, images, assigned, wanted, leaders, rules)))
    for key, photos in members.items():
        for part in {assigned[path] for path in photos if path in assigned}:
            earlier.note(key, part)
    return Dataset(split, remembered=earlier.remembered(split, [image for image in every if image.path in left_out]))


def _group_ties(paths: set[str], groups: Mapping[str, Sequence[str]], rank: Mapping[str, int]) -> list[list[str]]:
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


def _draw(
    name: str,
    images: Sequence[Image],
    assigned: dict[str, str],
    given: Mapping[str, str],
    leaders: Mapping[str, str],
    rules: Rules,
) -> Parts:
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
