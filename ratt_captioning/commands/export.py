"""`features`: the features of the tasks' images, as a file for --features."""

from pathlib import Path

from config import Config
from ratt_captioning.errors import UserError
from ratt_captioning.files import check_replaceable
from ratt_captioning.hardware import choose
from ratt_captioning.training.corpus import read_with_features
from ratt_captioning.vision.feature_files import save_npz


def export_features(config: Config, out: Path) -> str:
    """Return a line on what was written."""
    if out.is_dir() or (config.data and out.resolve().is_relative_to(config.data)):
        raise UserError("--out must name a file outside --data, which is never written to")
    check_replaceable(out, {"format.npy", "ids.npy", "features.npy", "encoder.npy"})
    dataset, found = read_with_features(config, choose(config.device).device)
    each = (found.file.read(place) if found.file else found.matrix[place] for place in found.places.values())
    save_npz(out, list(found.places), each, found.encoder, found.checksum)
    numbers = " × ".join(map(str, found.shape))
    return f"{out}: {len(found.places)} images of {len(dataset.tasks)} task(s), {numbers} numbers each"
