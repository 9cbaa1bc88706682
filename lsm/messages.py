"""What a run tells its user."""

import contextlib
import logging
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def printing() -> Iterator[None]:
    """Print the package's log, and afterwards leave the caller's logging as it was."""
    log, handler = logging.getLogger("lsm"), logging.StreamHandler(sys.stdout)
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
