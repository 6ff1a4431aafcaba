"""The part `lm` of benchmark.py: a step of examples/language_model.py against a plain transformers and peft loop.

It needs `pip install transformers peft`, and downloads distilgpt2.
"""

import multiprocessing
import resource

import numpy as np
import torch

import models
import train
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.datasets.tasks import Image, Task
from ratt_captioning.resolving import configure
from ratt_captioning.training.corpus import TaskData
from ratt_captioning.vision.feature_files import Features

MODEL = "distilbert/distilgpt2"
WIDTH, TASK_WORDS, STEPS = 2048, 2500, 3


def made_up_task(hardware, make_captions, count):
    """Each of its words is one piece of the model's."""
    from transformers import AutoTokenizer

    pieces = sorted(AutoTokenizer.from_pretrained(MODEL).get_vocab())
    words = [piece[1:] for piece in pieces if piece[0] == "Ġ" and piece[1:].isalpha() and piece[1:].isascii()]
    rng = np.random.default_rng(0)
    texts = make_captions(rng, count, words[:TASK_WORDS])
    texts += [" ".join(ten) for ten in np.reshape(words[:TASK_WORDS], (-1, 10))]  # so that the task has them all
    images = [Image(i, "", [text]) for i, text in enumerate(texts)]
    found = Features({str(i.id): i.id for i in images}, rng.random((len(images), WIDTH)).astype("f2"))
    return TaskData(
        Task("new", {"train": images, "val": images[:9], "test": images[:9]}),
        found,
        configure(min_count=1),
        hardware.device,
    )


def settings():
    import examples.language_model  # noqa: F401

    return configure(dataset="coco", preset="few", decoder="lm", strategy="ft", language_model=MODEL)


def our_steps(hardware, make_captions):
    config = settings()
    batches = np.arange(STEPS * config.batch).reshape(STEPS, -1)
    model = Captioner(config, hardware, WIDTH)
    models.TAGGER_EPOCHS = 1
    trainer = train.Trainer(model, train.prepare(model, [made_up_task(hardware, make_captions, batches.size)]))
    examples = trainer.lesson.sources[0].examples
    return lambda: [trainer.step(*examples.pack(captions)) for captions in batches]


def plain_steps(hardware, make_captions):
    """The same captions, adapters and prefix length; fp32, AdamW, and the model's own loss over all its pieces."""
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    config = settings()
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    adapters = peft.LoraConfig(r=config.rank, target_modules=["c_attn", "mlp.c_proj"], fan_in_fan_out=True)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapters).to(hardware.device).eval()
    length = config.prefix + config.shown_tags
    layers = torch.nn.Linear(WIDTH, 32), torch.nn.Tanh(), torch.nn.Linear(32, length * model.config.n_embd)
    prefix = torch.nn.Sequential(*layers).to(hardware.device)
    optimizer = torch.optim.AdamW([p for p in (*model.parameters(), *prefix.parameters()) if p.requires_grad])

    part = made_up_task(hardware, make_captions, STEPS * config.batch).train
    batches = []
    for places in np.arange(STEPS * config.batch).reshape(STEPS, -1):
        texts = [f"{tokenizer.eos_token} {part.captions[i][0]}{tokenizer.eos_token}" for i in places]
        tokens = tokenizer(texts, padding=True, return_tensors="pt").to(hardware.device)
        labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)
        labels = torch.nn.functional.pad(labels[:, 1:], (length + 1, 0), value=-100)
        batches.append((part.features[places].float(), tokens.input_ids, labels))

    def steps():
        for seen, ids, labels in batches:
            inputs = torch.cat([prefix(seen).unflatten(1, (length, -1)), model.get_input_embeddings()(ids)], 1)
            model(inputs_embeds=inputs, labels=labels, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return steps


def _peak_bytes(make_steps, hardware, make_captions):
    make_steps(hardware, make_captions)()
    if hardware.device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts kilobytes


def peak_bytes(make_steps, hardware, make_captions):
    """In a process of its own."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_peak_bytes, (make_steps, hardware, make_captions))
