"""Refusing at once a job that cannot fit."""

import psutil

from lsm.errors import InputError


def installed_memory() -> int:
    return psutil.virtual_memory().total


def require_memory(needed: float, job: str, fix: str) -> None:
    if needed > (installed := installed_memory()):
        raise InputError(
            f"{job} needs about {needed / 1e9:,.0f} GB of memory, and there are {installed / 1e9:,.0f} GB. {fix}"
        )
