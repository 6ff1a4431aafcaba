"""METEOR, which pycocoevalcap computes in a Java process."""

import shutil
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ratt_captioning.errors import UserError, ways_out
from ratt_captioning.scoring.treebank import Sentence


def meteor_obstacle() -> str | None:
    if not shutil.which("java"):
        return "METEOR needs Java: " + ways_out("install a Java runtime", "leave out --meteor")
    if not find_spec("pycocoevalcap"):
        return "METEOR needs pycocoevalcap: " + ways_out("pip install pycocoevalcap", "leave out --meteor")
    return None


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
