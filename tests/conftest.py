import os
from pathlib import Path

import pytest
import torch

# No test may reach the W&B service, whoever is logged in.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.pop("WANDB_API_KEY", None)
# The tests run side by side, and a resume is exact only with the same number of threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    if "LSM_DATA" not in os.environ:
        pytest.skip("LSM_DATA is not set")
    return Path(os.environ["LSM_DATA"])


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    from tests.support import write_cases

    return write_cases(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
