"""The part `vlm` of benchmark.py: a step of --decoder vlm against a plain transformers loop. It downloads the model."""

from functools import partial

import numpy as np
import torch

import train
from data import Image, Task
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.methods import vlm
from ratt_captioning.settings import configure
from ratt_captioning.vision.feature_files import Gathered
from ratt_captioning.vision.pretrained import load_smolvlm
from train import TaskData

CONFIG = configure(dataset="coco", decoder="vlm", strategy="ft", min_count=1)
STEPS, CAPTIONS_EACH = 3, 5


def made_up_photos(make_captions):
    """Their captions and their rows. Each word is one piece of the model's."""
    model = vlm.Described.of(CONFIG)
    pieces = sorted(model.tokenizer.get_vocab())
    words = [piece[1:] for piece in pieces if piece[0] == "Ġ" and piece[1:].isalpha() and piece[1:].isascii()]
    rng = np.random.default_rng(0)
    captions = np.reshape(make_captions(rng, STEPS * CONFIG.batch, words), (-1, CAPTIONS_EACH)).tolist()
    return captions, rng.normal(size=(len(captions), *model.shape)).astype("f2")


def our_steps(hardware, captions, rows):
    images = [Image(number, "", own) for number, own in enumerate(captions)]
    gathered = Gathered(keeps_rows=True)
    gathered.add([str(image.id) for image in images], rows, "made up")
    parts = dict.fromkeys(["train", "val", "test"], images)
    task = TaskData(Task("new", parts), partial(gathered.whole().seen, device=hardware.device), min_count=1)
    model = Captioner(CONFIG, hardware, rows.shape[2], rows=rows.shape[1])
    trainer = train.Trainer(model, train.prepare(model, [task]))
    return lambda: trainer.epoch(0, trainer.step)


class LowRankOnSequences(vlm.LowRank):
    def forward(self, x):
        return super().forward(x.flatten(0, 1)).unflatten(0, x.shape[:2])


def plain_steps(hardware, captions, rows):
    """The same rows, changes, precision and clipping, with a padded sequence for each caption and torch's Adam."""
    described = vlm.Described.of(CONFIG)
    whole = load_smolvlm(CONFIG.encoder, hardware.dtype)
    for layer in whole.model.text_model.layers:
        for name in vlm.ADAPTED:
            layer.set_submodule(name, LowRankOnSequences(layer.get_submodule(name), CONFIG.factors))
    whole.to(hardware.device)
    learned = [parameter for parameter in whole.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(learned, CONFIG.lr)
    prompt = vlm.BEFORE + "<image>" * rows.shape[1] + vlm.AFTER

    def steps():
        for photos in np.arange(len(rows)).reshape(STEPS, -1):
            texts = [f"{prompt} {caption}{vlm.STOP}" for photo in photos for caption in captions[photo]]
            listed = [torch.tensor(described.ids(text)) for text in texts]
            padded = torch.nn.utils.rnn.pad_sequence(listed, batch_first=True, padding_value=-100).to(hardware.device)
            ids = padded.clamp(min=0)
            padded[:, : len(described.ids(prompt))] = -100
            inputs = whole.get_input_embeddings()(ids)
            seen = torch.from_numpy(rows[photos.repeat(CAPTIONS_EACH)]).to(inputs)
            inputs[ids == whole.config.image_token_id] = seen.flatten(0, 1)
            with torch.autocast(hardware.device.type, torch.bfloat16, enabled=hardware.dtype == torch.bfloat16):
                loss = whole(inputs_embeds=inputs, labels=padded, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(learned, CONFIG.clip)
            optimizer.step()
            optimizer.zero_grad()

    return steps
