"""Handwritten digits on grass, against grass alone."""

import dataclasses

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lsm.clvm import sources
from lsm.clvm.data import PairedData
from lsm.errors import InputError, import_extra
from lsm.io.digits import mnist_digits
from lsm.training.data import Schema

DIGIT_STRENGTH = 0.5


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class DigitsOnGrass(PairedData):
    """5,000 faint digits, each on a random crop of grass, and 5,000 other crops."""

    def read(self, fitted: Schema | None) -> None:
        digits, labels = mnist_digits()
        grass = import_extra("skimage.data", "examples", "This example").grass() / np.float32(255)
        crops = sliding_window_view(grass, digits.shape[1:])
        places = np.random.default_rng(self.seed).integers(len(crops), size=(2, 2, len(digits)))
        target = sources.from_array(DIGIT_STRENGTH * digits + crops[*places[0]], "Digits on grass")
        target.carried["digit"] = labels.astype(str)
        self.clean = DIGIT_STRENGTH * digits.reshape(len(digits), -1)
        self.arrange([target, sources.from_array(crops[*places[1]], "Grass")], fitted)
        if self.is_new(fitted):
            raise InputError("Another --data.seed would test on digits that the model was trained on. Leave it out.")
