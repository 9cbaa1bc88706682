"""Finding presets, and the classes that their `task` names. Imports no torch."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from lsm.errors import InputError, suggest

if TYPE_CHECKING:
    from lsm.fitted import Fitted
    from lsm.training.data import Data
    from lsm.training.task import Task

_PACKAGE = Path(__file__).parent
# A wheel holds the presets inside the package, and a checkout beside it.
PRESET_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

# Configs and checkpoints name these keys, never an import path, so opening one runs no foreign code.
TASKS = {
    "gppvae": "gppvae.task:GPPVAE",
    "cvae": "gppvae.baselines:CVAE",
    "livae": "gppvae.baselines:LIVAE",
    "clvm": "clvm.task:LinearCLVM",
    "clvm_vae": "clvm.vae_task:ContrastiveVAE",
    "clvm_counts": "clvm.count_task:CountVAE",
    "nri": "nri.task:NRI",
    "nri_paper": "nri.paper_task:PaperNRI",
}
DATASETS = {
    "views": "gppvae.data:ViewData",
    "rotated_mnist": "gppvae.examples:RotatedDigits",
    "contrast": "clvm.data:ContrastData",
    "counts": "clvm.count_data:CountData",
    "digits_on_grass": "clvm.examples:DigitsOnGrass",
    "trajectories": "nri.data:TrajectoryData",
    "simulation": "nri.examples:SimulatedData",
}
FITTED = {"gppvae": "FittedGPPVAE", "clvm": "FittedCLVM", "nri": "FittedNRI"}
# The dataset that reads a user's files: by task, or else by family.
OWN_DATASET = {"gppvae": "views", "clvm": "contrast", "clvm_counts": "counts", "nri": "trajectories"}


class Classes(NamedTuple):
    task: "type[Task]"
    data: "type[Data]"
    fitted: "type[Fitted]"


def family(task: str) -> str:
    if task not in TASKS:
        raise InputError(f"There is no task {task!r}. {suggest(task, TASKS)}")
    return TASKS[task].split(".")[0]


def own_dataset(task: str) -> str:
    return OWN_DATASET.get(task) or OWN_DATASET[family(task)]


def classes(task: str, dataset: str) -> Classes:
    package = family(task)
    suited = [name for name, path in DATASETS.items() if path.startswith(f"{package}.")]
    if dataset not in suited:
        raise InputError(f"Task {task!r} has no dataset {dataset!r}. {suggest(dataset, suited)}")
    paths = TASKS[task], DATASETS[dataset], f"{package}.results:{FITTED[package]}"
    return Classes(*(pkgutil.resolve_name(f"lsm.{path}") for path in paths))


def presets() -> dict[str, Path]:
    paths = sorted(PRESET_DIR.glob("*/*.yaml"))
    return {path.relative_to(PRESET_DIR).with_suffix("").as_posix(): path for path in paths}


def find_config(preset_or_file: str) -> Path:
    if Path(preset_or_file).is_file():
        return Path(preset_or_file)
    known = presets()
    if preset_or_file not in known:
        raise InputError(f"--config {preset_or_file} is neither a file nor a preset. {suggest(preset_or_file, known)}")
    return known[preset_or_file]


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no options. See the output of --print_config for the layout.")
    return config
