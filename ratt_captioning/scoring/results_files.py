"""Reading the two files that evaluate.py scores."""

from pathlib import Path

from ratt_captioning.cells import captions_in
from ratt_captioning.errors import UserError, say
from ratt_captioning.files import read_json
from ratt_captioning.text import check_length


def read_captions(path: Path) -> dict[str, list[str]]:
    """Image id -> captions, from COCO's formats or {id: [captions]}. The ids 7, 7.0 and "7" are one image."""
    content = read_json(path)
    entries = content.get("annotations") if isinstance(content, dict) else content
    if entries is None and isinstance(content, dict):
        entries = [
            {"image_id": image, "caption": one.get("caption") if isinstance(one, dict) else one}
            for image, own in content.items()
            for one in (own if isinstance(own, list) and own else [own])
        ]
    if not isinstance(entries, list) or not entries:
        raise UserError(f'{path} holds no list of {{"image_id": ..., "caption": ...}} entries')
    captions: dict[str, list[str]] = {}
    for number, entry in enumerate(entries, 1):
        image = entry.get("image_id") if isinstance(entry, dict) else None
        if type(image) not in (int, float, str) or not isinstance(entry.get("caption"), str | list):
            raise UserError(f"{path}, entry {number}: needs an image_id, and text as its caption")
        name = str(int(image) if isinstance(image, float) and image.is_integer() else image)
        for caption in captions_in(entry["caption"], f"{path}, entry {number}") or [""]:
            check_length(caption, f"{path}, entry {number}")
            captions.setdefault(name.strip(), []).append(caption)
    return captions


def paired(references_path: Path, results_path: Path) -> tuple[list[list[str]], list[str]]:
    """The references and the result of each image that has a result."""
    truth = read_captions(references_path)
    found = read_captions(results_path)
    if blank := sum(not caption.strip() for group in truth.values() for caption in group):
        say(f"{references_path}: left out {blank} blank reference(s)")
        truth = {image: kept for image, group in truth.items() if (kept := list(filter(str.strip, group)))}
    if repeats := sum(len(captions) - len(set(captions)) for captions in found.values()):
        say(f"{results_path}: {repeats} result(s) repeat an earlier one, and count once")
        found = {image: list(dict.fromkeys(captions)) for image, captions in found.items()}
    for image, captions in found.items():
        if len(captions) > 1:
            raise UserError(
                f"{results_path}: image {image} has {len(captions)} captions; results have one an "
                "image, and the references' file comes first"
            )
    if unknown := [image for image in found if image not in truth]:
        raise UserError(
            f"{results_path}: {len(unknown)} image(s) have no reference in {references_path} (the first: {unknown[0]})"
        )
    if len(found) < len(truth):
        say(f"scoring the {len(found)} of {len(truth)} images that have a result")
    if len(found) == 1:
        say("warning: CIDEr is 0 for a single image: it weighs n-grams by their rarity across images")
    return [truth[image] for image in found], [caption for [caption] in found.values()]
