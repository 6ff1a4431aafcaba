"""`python evaluate.py`: reading the two files that it scores. And METEOR, which needs pycocoevalcap's Java process."""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from base import UserError, expecting, offered_flags, read_json, say
from data import check_length, without_markers
from evaluate import References, Sentence, words
from ratt_captioning.datasets.cells import captions_in
from ratt_captioning.errors import exit_status


def score_command(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Score captions; prints one JSON object.")
    parser.add_argument("references", type=Path, help="captions in COCO's annotation format")
    parser.add_argument("results", type=Path, help="one caption an image, in COCO's results format")
    parser.add_argument("--meteor", action="store_true", help="add METEOR (needs Java and pycocoevalcap)")
    args = parser.parse_args(argv)

    def score() -> None:
        offered_flags.set(set())
        print(json.dumps(score_files(args.references, args.results, args.meteor)))

    return exit_status(score)


def score_files(references_path: Path, results_path: Path, with_meteor: bool = False) -> dict[str, float]:
    if with_meteor and (obstacle := meteor_obstacle()):
        raise UserError(obstacle)
    truth, found = paired(references_path, results_path)
    references = References.of(truth)
    results = [words(caption) for caption in found]
    scores = references.scores(results)
    if with_meteor:
        scores["METEOR"] = meteor(references.references, results)
    return scores


def read_captions(path: Path) -> dict[str, list[str]]:
    """Image id -> captions, from COCO's or Karpathy's formats or {id: [captions]}. Ids 7, 7.0 and "7" are one."""
    content = read_json(path)
    entries = content.get("annotations") if isinstance(content, dict) else content
    if entries is None and isinstance(content, dict):
        if "images" in content:  # pycocoevalcap's users have COCO's own id, and for Flickr his running number
            with expecting(path, "a file of captions"):
                content = {one.get("cocoid", one.get("imgid")): one["sentences"] for one in content["images"]}
        entries = [{"image_id": i, "caption": own if isinstance(own, list) else [own]} for i, own in content.items()]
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
            captions.setdefault(name.strip(), []).append(without_markers(caption))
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
            how = "results have one an image, and the references' file comes first"
            raise UserError(f"{results_path}: image {image} has {len(captions)} captions; {how}")
    if unknown := [image for image in found if image not in truth]:
        raise UserError(f"{references_path} has no reference for {len(unknown)} image(s) (the first: {unknown[0]})")
    if len(found) < len(truth):
        say(f"scoring the {len(found)} of {len(truth)} images that have a result")
    if len(found) == 1:
        say("warning: CIDEr is 0 for a single image: it weighs n-grams by their rarity across images")
    return [truth[image] for image in found], [caption for [caption] in found.values()]


def meteor_obstacle() -> str | None:
    """What METEOR lacks here, with the one command that brings it."""
    needs = {}
    if not shutil.which("java"):
        needs["Java"] = "brew install --cask temurin" if sys.platform == "darwin" else "sudo apt install default-jre"
    if not find_spec("pycocoevalcap"):
        needs["pycocoevalcap"] = shlex.join([sys.executable, "-m", "pip", "install", "pycocoevalcap"])
    return f"METEOR needs {' and '.join(needs)}: {' && '.join(needs.values())}" if needs else None


def meteor(references: Sequence[Sequence[Sentence]], results: Sequence[Sentence]) -> float:
    """METEOR 1.5 by pycocoevalcap. ||| is the separator of its protocol, so no sentence may hold that."""
    scorer = meteor_process()
    theirs = {i: [" ".join(sentence).replace("|||", "") for sentence in group] for i, group in enumerate(references)}
    try:
        return scorer.compute_score(theirs, {i: [" ".join(s)] for i, s in enumerate(results)})[0]
    except (OSError, ValueError) as error:
        scorer.lock.release()  # left held, it would hang the scorer's destructor
        with suppress(OSError):
            scorer.meteor_p.stdin.close()  # and left open, this would make it print a traceback
        raise UserError("METEOR's Java process stopped; check that `java -version` works") from error


@cache
def meteor_process() -> Any:
    """pycocoevalcap's scorer, with a Java process that minds neither the locale nor the jar's path."""
    from pycocoevalcap.meteor import meteor as peer

    folder = Path(peer.__file__).parent
    plain = ["-Duser.language=en", "-Duser.country=US", "-Duser.language.format=en", "-Duser.country.format=US"]
    command = ["java", *plain, "-Dfile.encoding=UTF-8", "-Xmx2G", "-jar", peer.METEOR_JAR, "-", "-", "-stdio"]
    command += ["-l", "en", "-norm", "-a", "data/paraphrase-en.gz"]
    scorer = peer.Meteor.__new__(peer.Meteor)
    scorer.lock = threading.Lock()
    pipe = subprocess.PIPE
    scorer.meteor_p = subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    return scorer
