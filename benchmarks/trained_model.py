"""Runs google/flan-t5-base through `load_model` in each format. Needs transformers, and downloads the model."""

import tempfile
from pathlib import Path

import checkout  # noqa: F401
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, T5EncoderModel

from quantloader import load_model
from quantloader.ops.select import selector
from support.reference import WRITERS, quantize_state, relative_error

NAME = "google/flan-t5-base"
PROMPTS = [
    "A red fox trots across a frozen lake at dawn while the camera follows low over the ice.",
    "Close-up of an old watchmaker's hands, warm lamplight, shallow depth of field, dust in the air.",
    "Translate to German: the last train to the coast leaves at a quarter past nine.",
    "Two dancers spin through a rainy street market, neon signs reflected in the puddles.",
]


@torch.inference_mode()
def main():
    original = T5EncoderModel.from_pretrained(NAME, dtype=torch.float32).eval()
    batch = AutoTokenizer.from_pretrained(NAME)(PROMPTS, padding=True, return_tensors="pt")

    def encode(model):
        return model.eval()(**batch).last_hidden_state[batch.attention_mask.bool()]

    expected = encode(original)
    state = {key: value.clone() for key, value in original.state_dict().items() if "embed_tokens" not in key}
    layers = [name for name, module in original.named_modules() if isinstance(module, torch.nn.Linear)]
    print("| Format | Kernel calls | Error against the original | Error against the float twin |\n|---|---|---|---|")
    for format, writer in WRITERS.items():
        quantized, twin = quantize_state(state, [writer], layers)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            save_file(quantized, Path(folder) / "model.safetensors")
            with torch.device("meta"):
                model = T5EncoderModel(original.config)
            load_model(model, Path(folder) / "model.safetensors")
            before = selector.call_totals()
            output = encode(model)
            calls = (selector.call_totals() - before).total()
        original.load_state_dict(twin, strict=False)
        errors = relative_error(output, expected), relative_error(output, encode(original))
        print(f"| {format} | {calls} | {errors[0]:.3f} | {errors[1]:.1e} |")


if __name__ == "__main__":
    main()
