"""Writes inputs/public_images.txt, by which a record tells a public dataset's test images from a user's own.

python tests/store_public.py SAMPLES

SAMPLES holds copies of the datasets' annotations: coco-*/, flickr30k/ and msvd/. Only checksums are kept of them.
"""

import sys
import textwrap
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import data
from ratt_captioning.settings import configure
from ratt_captioning.storage.privacy import PUBLIC, image_checksum

if __name__ == "__main__":
    samples = Path(sys.argv[1])
    images = []
    for captions in samples.glob("coco-*/annotations/captions_val2014.json"):
        images += data.read_coco_images(captions.parents[1], "val2014", {})
    for flags in (dict(dataset="flickr30k", split="karpathy"), dict(dataset="msvd")):
        [task] = data.read_dataset(configure(data=samples / flags["dataset"], **flags)).tasks
        images += task.parts["test"]
    checksums = sorted({image_checksum(image.id, image.captions) for image in images})
    PUBLIC.write_text(textwrap.fill(" ".join(checksums), width=120) + "\n")
