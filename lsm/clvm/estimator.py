"""The contrastive models as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

import lsm


class ContrastiveEmbedding(TransformerMixin, BaseEstimator):
    """Maps rows to their target-only factors.

    `y` marks each row as target (true) or background (false), so that earlier steps of a Pipeline treat
    both sets alike. Or give the background to the constructor. `options` are those of `lsm.train`.
    """

    def __init__(
        self,
        n_components: int = 2,
        shared_dim: int | None = None,
        preset: str = "clvm/gaussian",
        background: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.n_components, self.shared_dim, self.preset = n_components, shared_dim, preset
        self.background, self.options = background, options

    def fit(self, X: Any, y: Any = None) -> Self:
        if self.background is not None:
            target, background = X, self.background
        elif y is not None and set(np.unique(y)) == {0, 1}:
            is_target = np.asarray(y, dtype=bool)
            target, background = X[is_target], X[~is_target]
        else:
            raise lsm.InputError("Give y, true for target rows and false for background rows, or else `background`.")
        sizes = {"target_dim": self.n_components, "shared_dim": self.shared_dim}
        options = {"enable_progress_bar": False, **sizes, **(self.options or {})}
        self.model_ = lsm.train(self.preset, target=target, background=background, **options)
        self.n_features_in_ = X.shape[1]
        return self

    def transform(self, X: Any) -> NDArray:
        check_is_fitted(self)
        return self.model_.embed(X)[self.get_feature_names_out()].to_numpy()

    def get_feature_names_out(self, input_features: Any = None) -> NDArray:
        return np.array([f"t{number + 1}" for number in range(self.n_components)], dtype=object)
