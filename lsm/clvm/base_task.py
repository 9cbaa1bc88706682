"""What every contrastive model offers to the results."""

import dataclasses
import math
from typing import NamedTuple

from torch import Tensor

from lsm.clvm.data import PairedData
from lsm.clvm.rows import Rows
from lsm.options import Count
from lsm.training.task import Task


class Explanation(NamedTuple):
    """Rows of one set, taken apart. Values are standardised."""

    shared: Tensor  # z, (rows, shared_dim)
    own: Tensor  # t, (rows, target_dim); no columns for the background
    whole: Tensor  # The model's value for every feature, (rows, features)
    target_only: Tensor  # The same without the shared part
    weight: Tensor | None = None  # Small for an outlier, (rows,)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ContrastTask(Task[Rows]):
    target_dim: Count = 2
    """Factors that only the target has."""
    shared_dim: Count | None = None
    """Factors that both sets have. By default as many as stand above the background's noise."""

    def independent_log_likelihood(self, target: Tensor) -> Tensor:
        """Return the baseline's log-likelihood of each standardised target row."""
        variance = self.constant("target_variance")
        squares = (target - self.constant("set_means")[:, 0]).square()
        return -(squares / variance + (2 * math.pi * variance).log()).nansum(1) / 2

    def explain(self, values: Tensor, is_target: bool) -> Explanation:
        raise NotImplementedError

    def loadings(self) -> tuple[Tensor, Tensor | None]:
        """Return each feature's standardised loading on t, and its standard deviation if that is known."""
        raise NotImplementedError

    def selected_features(self) -> Tensor | None:
        """Return which features have a target loading, if the model selects any."""
        return None

    def model_figures(self, data: PairedData) -> dict[str, float]:
        """Return figures about the model itself, such as the factors in use."""
        raise NotImplementedError
