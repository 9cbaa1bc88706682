"""A fitted model of any family: what `lsm.train` and `lsm.load` return."""

import dataclasses
import json
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch

from lsm import presets
from lsm.errors import InputError, suggest
from lsm.io.files import existing, is_path
from lsm.io.outputs import Files, write_files
from lsm.own_classes import require_trust
from lsm.training.batches import Batch
from lsm.training.checkpoints import read_checkpoint
from lsm.training.data import Data
from lsm.training.run_folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Stands in a config for data that was passed from Python.
IN_MEMORY = "<passed from Python>"


class Finding(NamedTuple):
    good: bool
    text: str


class Picture(NamedTuple):
    name: str
    caption: str
    figure: "Figure"
    private: bool = False  # It shows the user's own samples, so W&B gets it only on request.


class Fitted:
    """Methods that take `**data` accept the `--data.*` options. Without any they use the run's own data."""

    title: ClassVar[str]
    # What each figure of metrics.json means.
    meanings: ClassVar[dict[str, str]]
    # The result tables that show none of the user's rows, so that W&B gets them unasked.
    summary_tables: ClassVar[tuple[str, ...]] = ()

    def __init__(self, task: Any, config: dict[str, Any], own_data: Data | None = None) -> None:
        self.task, self.config = task, config
        self.metrics: dict[str, float] = {}  # The run's metrics.json.
        self._own_data = own_data

    # What a family implements.

    def results(self, data: Any) -> Files:
        """Return the result files for `data`. The first table is the main one."""
        raise NotImplementedError

    def pictures(self, data: Any, files: Files) -> list[Picture]:
        raise NotImplementedError

    def verdict(self, figures: dict[str, float]) -> list[Finding]:
        raise NotImplementedError

    def other_figures(self, data: Any) -> dict[str, float]:
        """Return the figures that are not means over test batches."""
        return {}

    # The same for all families.

    def __repr__(self) -> str:
        findings = self.verdict(self.metrics) if self.metrics else []
        return "\n".join([f"{type(self).__name__}: {self.title}", *(finding.text for finding in findings)])

    def evaluate(self, **data: Any) -> dict[str, float]:
        """Return the figures on the run's test rows, or on all rows of new data."""
        return self.figures(self.read(**data))

    def plots(self, **data: Any) -> dict[str, "Figure"]:
        loaded = self.read(**data)
        return {picture.name: picture.figure for picture in self.pictures(loaded, self.results(loaded))}

    def write(self, output: str | Path, data: Data, **request: Any) -> list[Path]:
        """Write the result files for `data` into the folder `output`."""
        files = self.results(data, **request)
        paths = [Path(output) / name for name in files]
        sources = [getattr(data, name) for name in data.sources]
        inputs = {Path(source).resolve() for source in sources if is_path(source)}
        if clashes := [path for path in paths if path.resolve() in inputs]:
            raise InputError(f"{clashes[0]} is an input and would be overwritten. Choose another --output.")
        write_files(files, Path(output))
        return paths

    def figures(self, data: Data) -> dict[str, float]:
        with torch.no_grad():
            for batch in self.task.batches(data.loader("test")):
                self.task.score(batch, data, "test")
            figures = self.task.collect_figures() | self.other_figures(data)
        return {name: value for name, value in figures.items() if math.isfinite(value)}

    def explained_figures(self) -> list[tuple[str, float, str]]:
        return [(name, value, self.meanings.get(name, "")) for name, value in self.metrics.items()]

    def batches(self, data: Data, split: str | None = None) -> Iterator[Batch]:
        return self.task.batches(data.loader(split))

    def data_classes(self) -> tuple[type[Data], type[Data]]:
        """Return the class of the run's data, and that for a user's files. They differ for the examples."""
        task = self.config["task"]
        own = presets.own_dataset(task)
        return presets.classes(task, self.config["dataset"]).data, presets.classes(task, own).data

    def read(self, **given: Any) -> Data:
        """Load data as the run did, but for the options given."""
        given = {name: value for name, value in given.items() if value is not None}
        if not given and self._own_data is not None:
            return self._own_data
        data_class, for_files = self.data_classes()
        saved = dict(self.config["data"])
        if given.keys() & set(for_files.inputs):
            data_class = for_files
            saved |= dict.fromkeys(for_files.inputs)
        names = [field.name for field in dataclasses.fields(data_class)]
        for name in given.keys() - names:
            raise InputError(f"There is no option --data.{name} for this data. {suggest(name, names)}")
        for name in given.keys() & {"val_fraction", "test_fraction"}:
            raise InputError(f"--data.{name} was fixed by the fit: changing it would test on training rows.")
        chosen = {name: saved[name] for name in names if name in saved} | given
        for name in data_class.sources:
            if isinstance(chosen[name], str) and chosen[name] == IN_MEMORY:
                if name in data_class.inputs:
                    raise InputError(f"This run's {name} was passed from Python. Give it as --data.{name}.")
                chosen[name] = None
        data = data_class(**chosen).load(self.task.schema)
        self.task.check_data(data)
        return data


def load_fitted(source: str | Path, device: str | torch.device = "cpu", trust: Collection[str] = ()) -> Fitted:
    """Open a checkpoint, or the best one of a run folder."""
    path = existing(source)
    folder = RunFolder(path)
    checkpoint = read_checkpoint(folder.best if path.is_dir() else path)
    require_trust(checkpoint["config"]["model"], trust, path)
    fitted = from_checkpoint(checkpoint, device, None)
    if folder.figures.is_file():
        fitted.metrics = json.loads(folder.figures.read_text())
    return fitted


def from_checkpoint(checkpoint: dict[str, Any], device: str | torch.device, data: Data | None) -> Fitted:
    config = checkpoint["config"]
    classes = presets.classes(config["task"], config["dataset"])
    task = classes.task(**config["model"])
    task.on_load_checkpoint(checkpoint)
    task.load_state_dict(checkpoint["state_dict"])
    return classes.fitted(task.to(device).eval().requires_grad_(False), config, data)
