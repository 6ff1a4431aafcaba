"""`submit`: the zip that COCO's test server takes."""

import io
import json
import zipfile
from pathlib import Path

from data import COCO_TEST_SERVER
from ratt_captioning.captioning.captioner import caption_together
from ratt_captioning.commands.caption import encode, encoder_of, load_models
from ratt_captioning.datasets import toy
from ratt_captioning.datasets.coco_files import read_coco_images
from ratt_captioning.datasets.download import download
from ratt_captioning.errors import UserError
from ratt_captioning.files import check_replaceable, write_whole
from ratt_captioning.hardware import choose
from ratt_captioning.resolving import download_folder


def submit(
    run: str | Path, out: Path, data: str = "", encoder: str = "", device: str = "auto", may_download: bool = True
) -> None:
    """Caption all of val2014 and test2014, and zip the two files under the names that the server expects."""
    names = {part: f"captions_{part}_scn_results.json" for part in ("test2014", "val2014")}
    check_replaceable(out, set(names.values()))
    models = load_models(run, choose(device), encoder)
    first = models[0]
    if len(first.heads) > 1:
        raise UserError(f"{run} has several tasks; the test server takes a run with --split karpathy")
    root = Path(data or first.config.data or toy.folder())
    if may_download and root == download_folder("coco"):
        download(COCO_TEST_SERVER, root)
    listed = {part: read_coco_images(root, part, {}) for part in names}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for part, images in listed.items():
            found = encode(first, images, encoder_of(first, encoder), skip_missing=True)
            if len(found.places) < len(images):
                raise UserError(f"the test server wants a caption for every photo of {part}; mend those first")
            seen = found.seen((image.id for image in images), first.hardware.device)
            captions = caption_together(models, first.heads[0].name, seen, first.config.beam)
            entries = [{"image_id": i.id, "caption": text} for i, text in zip(images, captions, strict=True)]
            archive.writestr(names[part], json.dumps(entries))
    write_whole(out, buffer.getbuffer())
