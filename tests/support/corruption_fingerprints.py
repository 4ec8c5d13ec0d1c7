"""Three numbers that tell a corrupted image from a slightly different one, and the scenes they are of.

The file beside this one holds them for Hendrycks and Dietterich's original functions, given our draws.
Code outside this repository made them, by passing our random numbers to make_imagenet_c.py and
make_cifar_c.py in place of numpy.random's, with scikit-image 0.26, OpenCV 5.1 and ImageMagick 6.9.11.
scikit-image draws impulse noise itself, so for that corruption the original confirms only the amounts.
"""

from pathlib import Path

import numpy as np

FILE = Path(__file__).with_suffix(".csv")


def scenes(height, width=None, count=None):
    """Ramps with sharp edges and grain, a grey corner and a black one, from whole numbers alone."""
    shape = (count or (4 if height < 100 else 1), height, width or height, 3)
    image, y, x, channel = np.indices(shape)
    grain = np.random.PCG64(0).random_raw(shape) % 23
    pixels = (x * (channel + 2) + y * (5 - 2 * channel) + 70 * (image + channel)) % 211 + grain.astype(int)
    pixels[:, :3, :3] = pixels[:, :3, :3, :1]
    pixels[:, -2:, -2:] = 0
    return pixels.astype(np.uint8)


def distance_and_roughness(pixels, clean):
    values = pixels.astype(np.int16)
    roughness = np.mean([np.abs(np.diff(values, axis=axis)).mean() for axis in (1, 2)])
    return np.abs(values - clean).mean(), roughness


def fingerprint(pixels, clean):
    """The last is a random projection, which moves when the same kind of damage lands elsewhere."""
    signs = (np.random.PCG64(1).random_raw(clean.shape) % 2).astype(int) * 2 - 1
    pattern = (signs * (pixels.astype(int) - clean)).sum() / np.sqrt(clean.size) / 10
    return (*distance_and_roughness(pixels, clean), pattern)
