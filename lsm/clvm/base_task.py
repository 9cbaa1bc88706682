"""What every contrastive model offers to the results."""

import dataclasses
from typing import NamedTuple

from torch import Tensor

from lsm.clvm.data import PairedData, Rows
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

    def explain(self, values: Tensor, is_target: bool) -> Explanation:
        raise NotImplementedError

    def loadings(self) -> tuple[Tensor, Tensor | None]:
        """Return each feature's standardised loading on t, and its standard deviation if that is known."""
        raise NotImplementedError

    def model_figures(self, data: PairedData) -> dict[str, float]:
        """Return figures about the model itself, such as the factors in use."""
        raise NotImplementedError
