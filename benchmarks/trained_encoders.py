"""Two trained transformers, each with inputs to calibrate on and other inputs to judge by.

Needs transformers, which downloads the models, and scikit-image for its sample photographs.
"""

from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import checkout  # noqa: F401
import numpy
import torch
from PIL import Image
from transformers import AutoTokenizer, T5EncoderModel, ViTModel

from quantloader.convert import Calibrator

VIT, T5 = "google/vit-base-patch16-224", "google/flan-t5-base"
PHOTOS = ("astronaut.png", "rocket.jpg", "coffee.png", "chelsea.png", "motorcycle_left.png", "ihc.png")


def encoders():
    """Yields (name, model, calibration inputs, held-out inputs)."""
    folder = Path(find_spec("skimage").origin).with_name("data")
    photos = numpy.stack([Image.open(folder / name).convert("RGB").resize((224, 224)) for name in PHOTOS])
    pixels = torch.from_numpy(photos).permute(0, 3, 1, 2) / 127.5 - 1
    yield VIT, ViTModel.from_pretrained(VIT, add_pooling_layer=False).float().eval(), pixels[:2], pixels[2:]

    passages = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text) > 1500]  # Python's manual.
    tokens = AutoTokenizer.from_pretrained(T5)(passages[:10], max_length=96, truncation=True, return_tensors="pt")
    yield T5, T5EncoderModel.from_pretrained(T5).float().eval(), tokens.input_ids[:4], tokens.input_ids[4:]


def linear_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}


def calibrated(model, inputs, rank=False):
    calibrator = Calibrator()
    with calibrator.recording(model):
        model(inputs)
    if rank:
        calibrator.rank(model, lambda: model(inputs).last_hidden_state)
    return calibrator.statistics()
