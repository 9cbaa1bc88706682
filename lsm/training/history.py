"""`metrics.csv`: every logged value, on disk as soon as it is logged."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from lsm.io.files import replacing, writing


class HistoryLogger(Logger):
    """Appends a row a call. Unlike Lightning's CSVLogger, it continues the file of a resumed run."""

    name = "history"
    version = 0

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.columns = ["step", "epoch", "stage"]

    def rewind(self, step: int) -> None:
        """Drop the rows after `step`, which a resumed run is about to log again."""
        rows = self._read()
        self.columns = list(rows[0]) if rows else self.columns
        self._rewrite([row for row in rows if int(row["step"]) <= step])

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if new := [name for name in metrics if name not in self.columns]:
            self.columns += new
            self._rewrite(self._read())
        with writing(self.path), self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self.columns).writerow({"step": step, **metrics})

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in `config.yaml`."""

    def _read(self) -> list[dict[str, str]]:
        if not self.path.exists():
            return []
        with self.path.open(newline="", encoding="utf-8") as file:
            # A kill can leave the last line unfinished.
            return list(csv.DictReader(line for line in file if line.endswith("\n")))

    def _rewrite(self, rows: list[dict[str, str]]) -> None:
        with replacing(self.path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self.columns)
            writer.writeheader()
            writer.writerows(rows)
