"""Rows of small images, each beside its difference from the first row."""

import torch
from PIL import Image, ImageDraw, ImageFont

IMAGES, SIDE, LABEL_WIDTH, GAP = 6, 64, 330, 2
DIFFERENCE_GAIN = 4


def _tile(image):
    pixels = (image.clamp(0, 1) * 255).round().to(torch.uint8).permute(1, 2, 0).numpy()
    return Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.NEAREST)


def save_sheet(rows, path):
    """`rows` are lists of [3, height, width] images from 0 to 1, by label."""
    expected, cell = next(iter(rows.values()))[:IMAGES], SIDE + GAP
    sheet = Image.new("RGB", (LABEL_WIDTH + 2 * len(expected) * cell, len(rows) * cell), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for row, (label, images) in enumerate(rows.items()):
        pen.text((6, row * cell + SIDE // 2), label, fill="black", font=font, anchor="lm")
        differences = [0.5 + DIFFERENCE_GAIN * (got - true) for got, true in zip(images, expected, strict=False)]
        for column, image in enumerate([*images[:IMAGES], *differences]):
            sheet.paste(_tile(image), (LABEL_WIDTH + column * cell, row * cell))
    sheet.save(path, optimize=True)
