"""Three trained transformers, each with inputs to calibrate on and inputs of another kind to judge by.

Needs transformers, which downloads the models, and scikit-image for its sample photographs.
"""

from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import checkout  # noqa: F401
import numpy
import torch
from PIL import Image
from transformers import AutoModel, AutoTokenizer, T5EncoderModel, ViTModel

from quantloader.convert import Calibrator

VIT, T5, SMOL = "google/vit-base-patch16-224", "google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
PHOTOS = ("astronaut.png", "rocket.jpg", "coffee.png", "chelsea.png")
OTHER_PICTURES = ("ihc.png", "hubble_deep_field.jpg", "page.png", "brick.png")
PROMPTS = (
    "A red fox trots across a frozen lake at dawn while the camera follows low over the ice. Mist hangs between the "
    "birches on the far shore, and the first sunlight turns the animal's breath to gold. Slow motion, 35 mm film.",
    "Close-up of an old watchmaker's hands, warm lamplight, shallow depth of field, dust in the air. He lifts a tiny "
    "spring with tweezers, hesitates, and sets it into the open case as rain runs down the window behind him.",
    "Zwei Tänzer wirbeln über einen verregneten Nachtmarkt, und die Leuchtreklamen spiegeln sich in den Pfützen. Die "
    "Kamera kreist langsam um das Paar, während Händler ihre Stände schließen und ein Hund unter dem Tisch schläft.",
    "masterpiece, best quality, watercolor, lighthouse on a cliff, stormy sea, seagulls, dramatic clouds, muted "
    "palette, paper texture, wide shot, rule of thirds, volumetric light, no people, highly detailed, autumn evening",
)


def _pixels(names):
    folder = Path(find_spec("skimage").origin).with_name("data")
    pictures = numpy.stack([Image.open(folder / name).convert("RGB").resize((224, 224)) for name in names])
    return torch.from_numpy(pictures).permute(0, 3, 1, 2) / 127.5 - 1


def _manual_and_prompts(name):
    passages = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text) > 1500]  # Python's manual.
    tokenizer = AutoTokenizer.from_pretrained(name)
    return (
        tokenizer(texts, max_length=length, truncation=True, return_tensors="pt").input_ids
        for texts, length in ((passages[:8], 128), (list(PROMPTS), 40))
    )


def encoders():
    """Yields (name, model, calibration inputs, held-out inputs)."""
    vit = ViTModel.from_pretrained(VIT, add_pooling_layer=False)
    yield VIT, vit.float().eval(), _pixels(PHOTOS), _pixels(OTHER_PICTURES)
    yield T5, T5EncoderModel.from_pretrained(T5).float().eval(), *_manual_and_prompts(T5)
    yield SMOL, AutoModel.from_pretrained(SMOL).float().eval(), *_manual_and_prompts(SMOL)


def linear_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}


@torch.no_grad()
def calibrated(model, inputs, rank=False):
    calibrator = Calibrator()
    with calibrator.recording(model):
        for one in inputs.split(1):
            model(one)
    if rank:
        calibrator.rank(model, lambda: model(inputs).last_hidden_state)
    return calibrator.statistics()
