"""Latent structure models: GPPVAE, contrastive latent variable models and NRI."""

from lsm.api import load, train
from lsm.errors import InputError, TrainingError

__all__ = ["InputError", "TrainingError", "load", "train"]
