"""The handwritten digits that scikit-learn ships, and how close other images come to them."""

from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import pairwise_distances

from purepen._cli.demo.settings import Floats


class Quality(NamedTuple):
    distance: float
    """The Fréchet distance between the two sets' pixels. Lower is better."""
    precision: float
    """The share of images that are as near to some real digit as that digit's fifth-nearest neighbour is."""
    classes: int
    """How many of the ten digits those images cover, counting a digit that has 2% of all the images."""

    def __str__(self) -> str:
        return (
            f"Fréchet distance {self.distance:.2f}, {self.precision:.0%} lie among real digits, "
            f"{self.classes} of 10 classes"
        )


class Digits:
    """1,797 images of 8 × 8 pixels, scaled to run from -1 to 1."""

    def __init__(self) -> None:
        data = load_digits()
        self.images: Floats = (data.images / 8 - 1).astype(np.float32)
        self.labels = data.target
        self._pixels = self.images.reshape(-1, 64)
        self._radii = np.partition(pairwise_distances(self._pixels), 5)[:, 5]

    def quality(self, images: Floats) -> Quality:
        """Precision is that of Kynkäänniemi et al. (2019), on pixels."""
        pixels = images.reshape(-1, 64)
        distances = pairwise_distances(pixels, self._pixels)
        among = (distances <= self._radii).any(1)
        shares = np.bincount(self.labels[distances[among].argmin(1)], minlength=10) / len(images)
        return Quality(frechet(pixels, self._pixels), float(among.mean()), int((shares >= 0.02).sum()))


def frechet(first: Floats, second: Floats) -> float:
    """The squared 2-Wasserstein distance between Gaussians fitted to two sets of rows."""
    a, b = np.cov(first, rowvar=False), np.cov(second, rowvar=False)
    shared = np.sqrt(np.linalg.eigvals(a @ b).real.clip(0)).sum()
    return float(((first.mean(0) - second.mean(0)) ** 2).sum() + np.trace(a + b) - 2 * shared)
