"""Rotated handwritten threes, after Casale et al. (2018)."""

import dataclasses

import numpy as np
from scipy import ndimage

from lsm.errors import InputError
from lsm.gppvae import sources
from lsm.gppvae.data import SampleData
from lsm.io.digits import mnist_digits
from lsm.io.tables import TableFormat
from lsm.training.data import Schema, fingerprint
from lsm.training.splits import CONTEXT, TEST, TRAIN, VAL, held_out_count

OBJECTS, ANGLES, HELD_OUT_ANGLE, DROPPED = 400, 16, 8, 0.25


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class RotatedDigits(SampleData):
    """400 threes at 16 angles. A quarter of the images are dropped, and one angle is kept for testing.

    A validation object is predicted at that angle, from its other images.
    """

    def read(self, fitted: Schema | None) -> None:
        if self.test_fraction != SampleData.test_fraction:
            raise InputError("This example tests on one whole angle, so --data.test_fraction does not apply.")
        images, labels = mnist_digits()
        threes = images[labels == 3][:OBJECTS]
        angles = np.arange(ANGLES) * 360 / ANGLES
        rotated = np.stack([ndimage.rotate(threes, angle, axes=(2, 1), reshape=False) for angle in angles], axis=1)

        random = np.random.default_rng(self.seed)
        validating = random.permutation(OBJECTS) < held_out_count(OBJECTS, self.val_fraction)
        dropped = np.zeros((OBJECTS, ANGLES), dtype=bool)
        for members in (validating, ~validating):
            order = random.permuted(np.tile(np.arange(members.sum()), (ANGLES, 1)), axis=1).T
            dropped[members] = order < DROPPED * members.sum()
        unseen = np.arange(ANGLES) == HELD_OUT_ANGLE
        split = np.where(validating[:, None], np.where(unseen, VAL, CONTEXT), np.where(unseen, TEST, TRAIN))
        objects, views = np.nonzero((split == VAL) | ~dropped)

        arrays = {"samples": rotated[objects, views].clip(0, 1), "object": objects, "view": angles[views]}
        found = sources.read_samples(arrays, "", TableFormat(), sources.Columns("object", None, None, None, None), None)
        found.table.name = "Rotated threes"
        self.arrange([found], fitted, {}, 360.0)
        self.split = split[objects, views]
        self.fingerprint = fingerprint([self.split, objects, views])
        if self.is_new(fitted):
            raise InputError("Another --data.seed would test on images that the model was trained on. Leave it out.")
        self.finish(fitted)
