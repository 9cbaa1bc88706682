"""Refusing at once a job that cannot fit."""

import psutil

from lsm.errors import InputError


def require_memory(needed: float, job: str, fix: str) -> None:
    installed = psutil.virtual_memory().total
    if needed > installed:
        raise InputError(
            f"{job} needs about {needed / 1e9:,.0f} GB of memory, and there are {installed / 1e9:,.0f} GB. {fix}"
        )
