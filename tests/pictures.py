"""Small synthetic image files."""

import io

import numpy as np
from PIL import Image


def picture(height=30, width=40, seed=0):
    """Smooth colours, which differ in every corner."""
    corners = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def opened(file, mode="RGB"):
    pixels = np.asarray(Image.open(io.BytesIO(file)).convert(mode))
    return pixels.reshape(*pixels.shape[:2], -1)
