"""A fitted contrastive model: embeddings, loadings, imputed and denoised values."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lsm.clvm import metrics, plots
from lsm.clvm.base_task import ContrastTask
from lsm.clvm.data import PairedData
from lsm.clvm.sources import RowSet
from lsm.fitted import Finding, Fitted, Picture
from lsm.io.outputs import Files, numbered_columns
from lsm.plotting import image_grid

# Past either limit a result of one value a feature goes to an .npz, as a spreadsheet could not open it.
WIDEST_TABLE, LARGEST_TABLE = 10_000, 20_000_000
SIGNIFICANCE = 0.05
SHOWN_IMAGES = 10
NORMAL_95 = 1.959964


class FittedCLVM(Fitted):
    task: ContrastTask
    title = "What the target has and the background lacks"
    summary_tables = ("ranked_features.csv",)
    meanings = {  # noqa: RUF012
        "contrast_p_value": "How often shuffled set labels show as much target-only variation. At least 0.005.",
        "log_likelihood": "Of a held-out target row, in nats. Higher is better. For some models a lower bound.",
        "reconstruction_log_likelihood": "The same given a draw of the row's own latents.",
        "loss": "The negative ELBO of a held-out row of either set.",
        "denoising_r2": "R\N{SUPERSCRIPT TWO} of the centred target-only part against held-out clean images.",
        "log_likelihood_pca": "Baseline: probabilistic PCA of both sets together, with as many factors.",
        "log_likelihood_independent": "Baseline: independent features.",
        "imputation_mse": "Squared error on hidden values of held-out target rows, in standardised units.",
        "imputation_mse_mean": "Baseline: the feature's mean.",
        "shared_factors": "Shared factors in use.",
        "target_factors": "Target-only factors in use.",
        "converged": "1 if EM met its tolerance.",
    }

    def embed(self, target: Any = None, **data: Any) -> pd.DataFrame:
        """Return each row's target-only factors, t1, t2, ..., beside its id and labels."""
        return self._result("target_embedding", target, data)

    def embed_shared(self, target: Any = None, **data: Any) -> pd.DataFrame:
        """Return each row's shared factors, z1, z2, ..."""
        return self._result("shared_embedding", target, data)

    def impute(self, target: Any = None, **data: Any) -> pd.DataFrame | NDArray:
        """Return the rows with their gaps filled in. Images and very large results come as an array."""
        return self._result("imputed_target", target, data)

    def denoise(self, target: Any = None, **data: Any) -> pd.DataFrame | NDArray:
        """Return the rows without their shared part and their noise."""
        return self._result("target_only", target, data)

    def loadings(self) -> pd.DataFrame:
        """Return how much each feature changes, in its own units, for one unit of each t."""
        loadings = self.task.loadings()[0].cpu() * self.task.schema["spread"][:, None]
        return pd.concat(
            [pd.DataFrame({"feature": self._feature_names()}), numbered_columns(loadings.numpy(), "t")], axis=1
        )

    def ranked_features(self) -> pd.DataFrame:
        """Return the features by their part in the contrast, with 95% intervals if the model has them."""
        loadings, deviation = self.task.loadings()
        table = self.loadings()
        table.insert(1, "importance", loadings.norm(dim=1).cpu().numpy())
        if (selected := self.task.selected_features()) is not None:
            table.insert(2, "selected", selected.cpu().numpy())
        if deviation is not None:
            margins = NORMAL_95 * (deviation.cpu() * self.task.schema["spread"][:, None]).numpy()
            for number, margin in enumerate(margins.T, start=1):
                table[f"t{number}_low"], table[f"t{number}_high"] = (
                    table[f"t{number}"] - margin,
                    table[f"t{number}"] + margin,
                )
        return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)

    def _result(self, stem: str, target: Any, data: dict[str, Any]) -> Any:
        files = self._row_results(self.read(target=target, **data), with_values=not stem.endswith("embedding"))
        return files[f"{stem}.csv"] if f"{stem}.csv" in files else files[f"{stem}.npz"]["values"]

    def results(self, data: PairedData, dense: bool = False) -> Files:
        """Return the result files.

        Args:
            dense: For sparse input, also write imputed_target and target_only, which are dense.
        """
        features = {"ranked_features.csv": self.ranked_features(), "loadings.csv": self.loadings()}
        return features | self._row_results(data, with_values=dense or not data.sparse_input)

    @torch.no_grad()
    def _row_results(self, data: Any, with_values: bool) -> Files:
        files: Files = {}
        for is_target, source in zip((True, False), data.sets, strict=False):
            filled = with_values and is_target
            small = math.prod(source.values.shape) <= LARGEST_TABLE
            shape = source.values.shape if filled else (0, 0)
            imputed, target_only = (np.empty(shape, np.float64 if small else np.float32) for _ in range(2))
            shared, own, weights, done = [], [], [], 0
            for rows in data.set_rows(is_target).split(data.evaluation_batch_size()):
                parts = self.task.explain(data.fetch(rows).values.to(self.task.device, self.task.dtype), is_target)
                shared.append(parts.shared.cpu())
                own.append(parts.own.cpu())
                weights += [] if parts.weight is None else [parts.weight.cpu()]
                here, done = slice(done, done + len(rows)), done + len(rows)
                if filled:
                    given = source.dense(here)
                    imputed[here] = np.where(np.isnan(given), self._in_units(parts.whole), given)
                    target_only[here] = self._in_units(parts.target_only)
            prefix = "shared" if is_target else "background"
            if is_target:
                files["target_embedding.csv"] = _beside(source, numbered_columns(torch.cat(own).numpy(), "t"))
            files[f"{prefix}_embedding.csv"] = _beside(source, numbered_columns(torch.cat(shared).numpy(), "z"))
            if weights:
                name = "target_weights.csv" if is_target else "background_weights.csv"
                files[name] = _beside(source, pd.DataFrame({"weight": torch.cat(weights).numpy()}))
            for stem, values in (("imputed_target", imputed), ("target_only", target_only))[: 2 * filled]:
                if small and len(source.shape) == 1 and source.shape[0] <= WIDEST_TABLE:
                    files[f"{stem}.csv"] = _beside(source, pd.DataFrame(values, columns=self._feature_names()))
                else:
                    names = {"feature": np.array(self._feature_names())} if len(source.shape) == 1 else {}
                    files[f"{stem}.npz"] = {"values": values.reshape(-1, *source.shape), **names}
        return files

    def _in_units(self, standardised: torch.Tensor) -> NDArray:
        return (standardised.cpu() * self.task.schema["spread"] + self.task.schema["mean"]).numpy()

    def _feature_names(self) -> list[str]:
        return self.task.schema["features"] or [str(index) for index in range(len(self.task.schema["mean"]))]

    def other_figures(self, data: PairedData) -> dict[str, float]:
        figures = self.task.model_figures(data)
        if data.clean is not None and len(rows := data.set_rows(True, "test")):
            part = self.task.explain(data.fetch(rows).values.to(self.task.device, self.task.dtype), True).target_only
            figures["denoising_r2"] = metrics.centred_r2(self._in_units(part), data.clean[rows])
        return figures if len(data.sets) < 2 else {"contrast_p_value": metrics.contrast_p_value(data), **figures}

    @torch.no_grad()
    def pictures(self, data: PairedData, files: Files) -> list[Picture]:
        target = data.sets[0]
        own, shared = (
            files[f"{kind}_embedding.csv"].select_dtypes("floating").to_numpy() for kind in ("target", "shared")
        )
        few = [name for name in target.carried if 1 < target.carried[name].nunique() <= plots.MOST_COLOURS]
        scatter = plots.embedding(own, shared, target.carried[few[0]] if few else None)
        caption = "The target's rows in the factors that only it has, and in those that it shares. No label was fitted."
        if len(target.shape) == 1:
            ranked = files["ranked_features.csv"]
            bars = plots.top_features(ranked["feature"].tolist(), ranked["importance"].to_numpy())
            return [
                Picture("embedding", caption, scatter),
                Picture("features", "The features with the most target-only variation.", bars),
            ]
        rows = np.linspace(0, len(target) - 1, min(len(target), SHOWN_IMAGES)).astype(int)
        parts = self.task.explain(data.fetch(torch.from_numpy(rows)).values.to(self.task.device, self.task.dtype), True)
        background_mean = self.task.schema["set_means"][:, 1].to(parts.whole)
        strips = {
            "input": target.values[rows],
            "shared part": self._in_units(parts.whole - parts.target_only + background_mean),
            "target only": self._in_units(parts.target_only),
        }
        scaled = {
            name: (strip - np.nanmin(strip)) / max(np.nanmax(strip) - np.nanmin(strip), 1e-12)
            for name, strip in strips.items()
        }
        grid = image_grid({name: strip.reshape(-1, *target.shape) for name, strip in scaled.items()})
        return [
            Picture("embedding", caption, scatter),
            Picture("parts", "Target images taken apart, each row on its own scale.", grid, True),
        ]

    def verdict(self, figures: dict[str, float]) -> list[Finding]:
        p_value = figures["contrast_p_value"]
        found = p_value < SIGNIFICANCE
        findings = [
            Finding(
                found,
                f"The target has variation that the background lacks (p = {p_value:.2g})."
                if found
                else f"There is no clear contrast (p = {p_value:.2g}): any pattern in the embedding may be chance.",
            )
        ]
        if "log_likelihood_independent" in figures:
            gain = figures["log_likelihood"] - figures["log_likelihood_independent"]
            side = "more" if gain > 0 else "less"
            text = f"Held-out target rows are {abs(gain):.3g} nats {side} likely than with independent features."
            findings.append(Finding(gain > 0, text))
        if figures["target_factors"] < self.task.target_dim:
            text = f"{figures['target_factors']} of {self.task.target_dim} target-only factors are in use."
            findings.append(Finding(figures["target_factors"] > 0, text))
        if figures.get("converged") == 0:
            findings.append(Finding(False, "EM had not converged when it stopped."))
        return findings


def _beside(source: RowSet, table: pd.DataFrame) -> pd.DataFrame:
    carried = source.carried.rename(columns=lambda name: f"{name}_label" if name in table else name)
    return pd.concat([carried, table], axis=1)
