"""A fitted GPPVAE or baseline: predicted views, latents, and the factors of objects and views."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image

from lsm.errors import InputError, suggest
from lsm.fitted import Finding, Fitted, Picture
from lsm.gppvae import plots
from lsm.gppvae.base_task import ViewTask
from lsm.gppvae.data import SampleData, Samples
from lsm.gppvae.intervals import NORMAL_90
from lsm.gppvae.metrics import baseline_errors
from lsm.io.outputs import Files, file_stem, numbered_columns
from lsm.memory import require_memory
from lsm.plotting import image_grid, literal
from lsm.training.batches import Batch, Loader

BASELINES = {
    "mse_additive": "object mean + view mean",
    "mse_object_mean": "the object's mean",
    "mse_overall_mean": "the overall mean",
}
SHOWN_IMAGES, SHOWN_VECTORS, SHOWN_NAMES = 10, 3, 100
SWEEP_STEPS = 36
# A latent dimension is in use if its mean varies more than this over the samples.
ACTIVE_VARIANCE, ACTIVITY_ROWS = 0.01, 500


class FittedGPPVAE(Fitted):
    task: ViewTask
    title = "Any object in any view"
    summary_tables = ("views.csv",)
    meanings = {  # noqa: RUF012
        "mse": "Mean squared error of held-out samples predicted from their object and view, in the data's units.",
        **{name: f"Baseline: {text}." for name, text in BASELINES.items()},
        "crps": "Continuous ranked probability score of those predictions. Lower is better.",
        "coverage_90": "Share of true values within 1.645 standard deviations.",
        "coverage_90_foreground": "The same for pixels that differ from the images' border colour.",
        "active_latents": "Latent dimensions that vary between samples.",
    }

    def predict_views(self, query: Any, context: Any = None, **data: Any) -> dict[str, NDArray]:
        """Return `mean` and `std` for each row of a table of objects and views.

        `context` gives samples of objects that the model has not seen.
        """
        loaded: Any = self.read(query=query, context=context, **data)
        self.task.adopt(loaded, all_rows=True)
        return self._answer(loaded)

    def encode(self, path: Any = None, **data: Any) -> pd.DataFrame:
        """Return each sample's latents, z1, z2, ..., beside its id, object and view."""
        return self._latents(self.read(path=path, **data))  # type: ignore[arg-type]

    def sweep(self, object_name: Any, context: Any = None, **data: Any) -> dict[str, NDArray]:
        """Return `predict_views` for one object, through all named views or along the numeric ones."""
        return self.predict_views(self._sweep_query(object_name), context, **data)

    def _sweep_query(self, object_name: Any) -> pd.DataFrame:
        schema, columns = self.task.schema["view"], self.task.schema["view_columns"]
        if schema["names"] is not None:
            views = [name.split(", ") if len(columns) > 1 else [name] for name in schema["names"]]
        elif len(columns) > 1:
            views = schema["values"].tolist()
        elif period := schema["observed"]["periods"][0]:
            views = np.linspace([0], [period], SWEEP_STEPS, endpoint=False).tolist()
        else:
            views = np.linspace(schema["values"][0], schema["values"][-1], SWEEP_STEPS).tolist()
        object_column = self.config["data"].get("object_column", "object")
        return pd.DataFrame(views, columns=columns).assign(**{object_column: object_name})

    def results(self, data: SampleData, sweep: str | None = None) -> Files:
        """Return the result files.

        Args:
            sweep: Also predict this object through all views, as a strip and a GIF.
        """
        files: Files = {}
        with torch.no_grad():
            self.task.adopt(data, all_rows=True)
            if data.found[-1].samples is None:
                files["predictions.npz"] = answer = self._answer(data)
                for row, image in enumerate(self._images(answer["mean"])):
                    name = file_stem(f"{answer['object'][row]}_{_view_name(answer['view'][row])}")
                    files[f"predictions/{row}_{name}.png"] = image
            if len(data.split):
                files["latents.csv"] = self._latents(data)
            for kind, (names, factors) in self._factors(data).items():
                labels = pd.DataFrame(names, columns=self.task.schema["view_columns"] if names.ndim == 2 else [kind])
                files[f"{kind}s.csv"] = pd.concat([labels, numbered_columns(factors, "f")], axis=1)
        if sweep is not None:
            if sweep not in data.objects.names:
                raise InputError(
                    f"--sweep names the unknown object {sweep!r}. {suggest(sweep, data.objects.names[:1000].tolist())}"
                )
            is_new = sweep not in self.task.schema["object"]["names"]
            context = (getattr(data, "context", None) or getattr(data, "path", None)) if is_new else None
            files["sweep.npz"] = answer = self.sweep(sweep, context)
            if images := self._images(answer["mean"]):
                files |= {
                    "sweep.gif": images,
                    "sweep.png": Image.fromarray(np.hstack([np.asarray(image) for image in images])),
                }
        return files

    def _on_device(self, data: SampleData, objects: NDArray, views: NDArray) -> Iterator[Samples]:
        indices = (torch.from_numpy(index).split(data.evaluation_batch_size()) for index in (objects, views))
        for chunk in zip(*indices, strict=True):
            yield Batch(data.pairs(*chunk), chunk[0], 0, False).to(self.task.device, self.task.dtype).content

    @torch.no_grad()
    def _answer(self, data: SampleData) -> dict[str, NDArray]:
        objects, views = (side.of_row[len(data.split) :] for side in (data.objects, data.views))
        shape = (len(objects), *self.task.schema["sample_shape"])
        require_memory(24.0 * np.prod(shape, dtype=float), "Answering this query", "Split it into several.")
        parts = [[part.cpu() for part in self.task.predict(pairs)] for pairs in self._on_device(data, objects, views)]
        mean, deviation = (torch.cat(part).reshape(shape).numpy() for part in zip(*parts, strict=True))
        view = data.views.names[views]
        return {
            "mean": mean,
            "std": deviation,
            "object": data.objects.names[objects],
            "view": view[:, 0] if view.shape[1:] == (1,) else view,
        }

    @torch.no_grad()
    def _latents(self, data: SampleData) -> pd.DataFrame:
        # Filled in place: small pieces kept between large temporaries would pin the memory around them.
        means = torch.empty(len(data.split), self.task.latent_dim or 0, dtype=self.task.dtype)
        for batch in self.batches(data):
            means[batch.rows.cpu()] = self.task.encode(batch.content)[0].cpu()
        names = ["id", "object", *self.task.schema["view_columns"]]
        labels = [
            pd.DataFrame(
                dict(
                    zip(
                        names,
                        (part.ids(), *map(part.table.text, [part.object_column, *data.view_columns_of(part)])),
                        strict=True,
                    )
                )
            )
            for part in data.found
            if part.samples is not None
        ]
        table = pd.concat(labels, ignore_index=True).assign(split=data.split_names())
        return pd.concat([table, numbered_columns(means.numpy(), "z")], axis=1)

    def _factors(self, data: SampleData) -> dict[str, tuple[NDArray, NDArray]]:
        names = {"object": data.objects.names, "view": data.views.names}
        return {kind: (names[kind], factors.cpu().numpy()) for kind, factors in self.task.factors(data).items()}

    def _unit_range(self, samples: NDArray) -> NDArray:
        low, high = self.task.schema["range"]
        low, high = next(((0, top) for top in (1, 255) if low >= 0 and top / 4 < high <= top), (low, high))
        return (samples - low) / (high - low)

    def _images(self, samples: NDArray) -> list[Image.Image]:
        shape = self.task.schema["shape"]
        if len(shape) == 1:
            return []
        pixels = np.round(255 * self._unit_range(samples).clip(0, 1)).reshape(-1, *shape)
        return [Image.fromarray((image if shape[2] == 3 else image.mean(axis=2)).astype(np.uint8)) for image in pixels]

    def figures(self, data: Any) -> dict[str, float]:
        with torch.no_grad():
            self.task.adopt(data, all_rows=False)
        return super().figures(data)

    def other_figures(self, data: SampleData) -> dict[str, float]:
        rows = data.rows()[:: 1 + len(data.split) // ACTIVITY_ROWS]
        if len(rows) < 2:
            return {}
        batches = self.task.batches(Loader(data.fetch, [rows], data.evaluation_batch_size()))
        means = torch.cat([self.task.encode(batch.content)[0] for batch in batches])
        return baseline_errors(data) | {"active_latents": int((means.var(0) > ACTIVE_VARIANCE).sum())}

    @torch.no_grad()
    def pictures(self, data: SampleData, files: Files) -> list[Picture]:
        self.task.adopt(data, all_rows=False)
        held_out = len(data.rows("test")) > 0
        rows = data.rows("test" if held_out else None)
        is_image = len(self.task.schema["shape"]) > 1
        rows = rows[
            np.linspace(0, len(rows) - 1, min(len(rows), SHOWN_IMAGES if is_image else SHOWN_VECTORS)).astype(int)
        ]
        content = Batch(data.fetch(rows), rows, len(rows), True).to(self.task.device, self.task.dtype).content
        truth, mean, deviation = (part.cpu().numpy() for part in (content.samples, *self.task.predict(content)))
        objects, views = (
            data.objects.names[data.objects.of_row[rows.numpy()]],
            data.views.names[data.views.of_row[rows.numpy()]],
        )
        if is_image:
            strips = {
                "truth": self._unit_range(truth),
                "predicted": self._unit_range(mean),
                "uncertainty": deviation / deviation.max(),
            }
            figure = image_grid(
                strips,
                [
                    f"{literal(name, 10)}\n{literal(_view_name(view), 10)}"
                    for name, view in zip(objects, views, strict=True)
                ],
            )
        else:
            titles = [f"{name}, view {_view_name(view)}" for name, view in zip(objects, views, strict=True)]
            figure = plots.vectors(truth, mean, NORMAL_90 * deviation, titles, self.task.schema["features"])
        caption = f"{'Held-out' if held_out else 'Training'} samples, predicted from their object and view alone."
        pictures = [Picture("predictions", caption, figure, private=True)]
        if "mse" in self.metrics:
            bars = {"this model": self.metrics["mse"]} | {
                text: self.metrics[name] for name, text in BASELINES.items() if name in self.metrics
            }
            pictures.append(Picture("errors", "Held-out error beside the baselines.", plots.errors(bars)))
        sides = {}
        for kind, (names, factors) in self._factors(data).items():
            shown = slice(None, None, 1 + len(names) // (SHOWN_NAMES + 1))
            sides[f"{kind.capitalize()}s"] = factors[shown], [_view_name(name) for name in names[shown]]
        if sides:
            pictures.append(
                Picture(
                    "covariances", "How alike the model finds the objects, and the views.", plots.correlations(sides)
                )
            )
        return pictures

    def verdict(self, figures: dict[str, float]) -> list[Finding]:
        if "mse" not in figures:
            return [Finding(False, "Nothing was held out, so the predictions are unchecked.")]
        best = min(BASELINES, key=lambda name: figures[name])
        ratio = figures["mse"] / max(figures[best], 1e-300)
        text = (
            f"Held-out samples have a mean squared error of {figures['mse']:.3g}: {ratio:.2g} times that of the "
            f"best baseline, {BASELINES[best]}."
        )
        coverage = figures["coverage_90"]
        findings = [
            Finding(ratio < 0.95, text),
            Finding(0.85 <= coverage <= 0.96, f"The 90% intervals hold {coverage:.0%} of held-out values."),
        ]
        if figures.get("active_latents") == 0:
            findings.append(Finding(False, "The latents collapsed: all samples get the same. Lower --model.noise_std."))
        return findings


def _view_name(view: Any) -> str:
    return view if isinstance(view, str) else ", ".join(f"{value:g}" for value in np.atleast_1d(view))
