"""The DataModule for samples of objects in views."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from lsm.errors import InputError, listing
from lsm.gppvae import holdout, sides, sources
from lsm.gppvae.intervals import border_colour
from lsm.gppvae.kernels import spread_out
from lsm.gppvae.sides import Side, SideSchema
from lsm.gppvae.sources import Observations
from lsm.io.images import natural_order
from lsm.options import Positive, Source
from lsm.training.data import Data, Schema, TableOptions, fingerprint
from lsm.training.splits import CONTEXT, TEST, TRAIN, split_groups

# Scales come from at most about this many values of the training set.
SCALING_VALUES = 20_000_000
# The most inducing points that a model may ask for.
MOST_INDUCING = 256
EVALUATION_VALUES = 400_000


class Stored(NamedTuple):
    samples: Tensor  # As in the file, and perhaps mapped from it.
    object: Tensor
    view: Tensor


class Samples(NamedTuple):
    samples: Tensor  # (rows, *shape), in the data's units; NaN marks a gap
    object: Tensor  # (rows,), an index
    view: Tensor
    object_features: Tensor  # (rows, features); no columns where they are learned
    view_features: Tensor


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class SampleData(Data[Samples]):
    """Samples, read from a file or generated. `objects` and `views` also cover any queries."""

    learn_view_features: bool = False
    """Treat numeric views as names, and learn their features as for text."""

    def arrange(self, found: list[Observations], fitted: Schema | None, tables: dict[str, Any], periods: Any) -> None:
        """Index the rows of all of `found`, of which those with samples come first."""
        self.found, self.notes = found, [note for part in found for note in part.notes]
        self.schema = dict(fitted) if fitted else self._describe_sides(found[0], tables, periods)
        self.objects = self._side("object", found, tables)
        self.views = self._side("view", found, tables)
        parts = [self._shaped(part) for part in found if part.samples is not None]
        samples = parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty((0, *self.schema["shape"]))])
        indices = (torch.from_numpy(side.of_row[: len(samples)]) for side in (self.objects, self.views))
        self.content = Stored(torch.from_numpy(samples), *indices)  # type: ignore[assignment]

    def _describe_sides(self, found: Observations, tables: dict[str, Any], periods: Any) -> Schema:
        assert found.samples is not None
        table, shape = found.table, list(found.samples.shape[1:])
        schema: Schema = {
            "sample_shape": shape,
            "shape": [*shape, 1] if len(shape) == 2 else shape,
            "features": found.feature_names,
            "view_columns": found.view_columns,
        }
        numeric = all(map(table.is_numeric, found.view_columns)) and not self.learn_view_features
        for kind, columns in (("object", [found.object_column]), ("view", found.view_columns)):
            given = tables.get(kind)
            side: SideSchema = {"names": None, "observed": None}
            if given is not None:
                side["observed"] = sides.describe_features(
                    given.to_numpy(), list(given), _periods(periods if kind == "view" else None, list(given))
                )
                side |= {
                    "names": given.index.tolist(),
                    "table": sides.encode_features(given.to_numpy(), side["observed"]),
                }
            elif kind == "view" and numeric:
                side["observed"] = sides.describe_features(
                    table.complete_numbers(columns), columns, _periods(periods, columns)
                )
            else:
                side["names"] = sorted(pd.unique(sides.keys_of(table, columns)).tolist(), key=natural_order)
            schema[kind] = side
        if periods is not None and schema["view"]["observed"] is None and not self.learn_view_features:
            table.complete_numbers(found.view_columns)
        return schema

    def _side(self, kind: str, found: list[Observations], tables: dict[str, Any]) -> Side:
        schema = dict(self.schema[kind])
        if schema["names"] is None:
            values = [part.table.complete_numbers(self.view_columns_of(part)) for part in found]
            return sides.numeric_side(np.concatenate(values), schema)
        indices = []
        for part in found:
            keys = sides.keys_of(part.table, [part.object_column] if kind == "object" else self.view_columns_of(part))
            may_be_new = kind == "object" and part.samples is not None
            side = sides.named_side(part.table, keys, kind, schema, tables.get(kind), may_be_new)
            schema |= {"names": side.names, "table": side.features}
            indices.append(side.of_row)
        return side._replace(of_row=np.concatenate(indices))

    def view_columns_of(self, part: Observations) -> list[str]:
        expected = self.schema["view_columns"]
        if len(part.view_columns) != len(expected):
            raise InputError(f"{part.table.name} needs the view columns {listing(expected)}. Add them.")
        by_name = [part.table.find(name) for name in expected]
        return [name for name in by_name if name] if all(by_name) else part.view_columns

    def _shaped(self, part: Observations) -> NDArray:
        samples, shape = part.samples, self.schema["shape"]
        assert samples is not None
        if list(samples.shape[1:]) not in (shape, self.schema["sample_shape"]):
            raise InputError(
                f"{part.table.name} has samples of shape {samples.shape[1:]}, but the model's are "
                f"{tuple(self.schema['sample_shape'])}. Bring them to that shape."
            )
        usable = samples.dtype.isnative and samples.flags.writeable and min(samples.strides) >= 0
        return (samples if usable else samples.astype(samples.dtype.newbyteorder("="))).reshape(-1, *shape)

    def finish(self, fitted: Schema | None) -> None:
        """Once the split is set, take the scales and the inducing points from the training rows."""
        values = math.prod(self.schema["shape"])
        if self.batch_size is None:
            self.batch_size = int(np.clip(2 ** int(math.log2(max(1, len(self.rows("train")) / 40))), 16, 256))
        if fitted:
            return
        rows = self.rows("train")
        samples = self.content.samples[rows[:: max(1, len(rows) * values // SCALING_VALUES)]].double()
        is_image = samples.ndim == 4
        known = samples.isfinite()
        if not is_image and not known.any(0).all():
            index = int(known.any(0).int().argmin())
            name = (self.schema["features"] or range(values))[index]
            raise InputError(
                f"{self.found[0].table.name}: feature {name!r} has no value in the training rows. Remove it."
            )
        mean = samples.nanmean(0).nan_to_num(float(samples.nanmean()))
        variance = (samples - mean).square_().nanmean(0)
        # Pixels share one unit, and the columns of a table do not.
        spread = (variance.nanmean() if is_image else variance).sqrt()
        if not spread.max() > 0:
            raise InputError(f"{self.found[0].table.name}: all training samples are the same. Check the input.")
        self.schema |= {
            "mean": mean,
            "spread": spread.where(spread > 0, 1),
            "range": [float(np.nanmin(samples.numpy())), float(np.nanmax(samples.numpy()))],
            "background": border_colour(samples) if is_image else None,
            "gaps": not is_image or not bool(known.all()),
            "training_rows": len(rows),
        }
        for kind, side in (("object", self.objects), ("view", self.views)):
            trained = np.unique(side.of_row[rows])
            self.schema[kind]["count"] = len(side.names)
            if self.schema[kind]["observed"]:
                self.schema[kind]["inducing"] = spread_out(
                    side.features[trained[:: 1 + len(trained) // 20_000]], MOST_INDUCING
                )
        if self.schema["view"]["names"] is None:
            self.schema["view"]["values"] = torch.from_numpy(
                self.views.names[:: 1 + len(self.views.names) // 1000].copy()
            )

    def pairs(self, objects: Tensor, views: Tensor, samples: Tensor | None = None) -> Samples:
        samples = torch.empty(len(objects), 0) if samples is None else samples
        features = self.objects.features[objects], self.views.features[views]
        return Samples(samples, objects, views, *features)

    def fetch(self, rows: Tensor) -> Samples:
        samples, objects, views = super().fetch(rows)[:3]
        return self.pairs(objects, views, samples if samples.dtype == torch.float64 else samples.float())

    def evaluation_batch_size(self) -> int:
        return int(np.clip(EVALUATION_VALUES // math.prod(self.schema["shape"]), 8, 2048))

    def describe(self) -> list[str]:
        main, schema = self.found[0], self.schema
        kinds = {kind: "observed" if schema[kind]["observed"] else "learned" for kind in ("object", "view")}
        periods = [period for period in (schema["view"]["observed"] or {}).get("periods", ()) if period]
        context = len(self.rows("context"))
        return [
            f"{main.table.name}: {len(self.split):,} samples of shape {tuple(schema['sample_shape'])}, with values "
            f"from {schema['range'][0]:.4g} to {schema['range'][1]:.4g}, "
            f"in {self.content.samples.nbytes / 1e6:,.1f} MB.",
            f"{len(self.objects.names):,} objects with {kinds['object']} features, and {len(self.views.names):,} "
            f"views with {kinds['view']} features"
            + (f" of period {listing(f'{p:g}' for p in periods)}." if periods else "."),
            self.describe_split("samples") + f" {context:,} more are context for held-out objects." * bool(context),
            *self.notes,
        ]


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ViewData(TableOptions, SampleData):
    """Samples of objects seen in views."""

    path: Source | None = None
    """An .npz with 'samples', 'object' and 'view'; a table with a row a sample; or a folder of images."""
    pattern: str | None = None
    """How a folder's files are named, such as 'obj{object}__{view}.png'."""
    samples: Source | None = None
    """An .npy with a sample for each row of the table. It is read from disk as needed."""
    object_column: str = "object"
    """The table's column of object names."""
    view_columns: list[str] | None = None
    """The table's columns that give the view. By default 'view', or 'view1', 'view2' and so on."""
    feature_columns: list[str] | None = None
    """The table's measurements. By default all other columns."""
    id_column: str | None = None
    """A column that names each sample in the results. By default 'id' or 'path'."""
    view_period: Positive | list[Positive | None] | None = None
    """The period of numeric views, such as 360; for several columns a list, with null for no period."""
    object_features: Source | None = None
    """A table of observed features, a row an object. Without it they are learned."""
    view_features: Source | None = None
    """A table of observed features, a row a view."""
    hold_out: Literal["pairs", "views", "objects"] = "pairs"
    """What is held out. Half of a held-out object's samples serve to predict the other half."""
    group_column: str | None = None
    """A column, or an array in the .npz, whose samples stay in one split."""
    query: Source | None = None
    """For lsm.predict: a table of the objects and views to predict."""
    context: Source | None = None
    """For lsm.predict and lsm.evaluate: samples of new objects, in any form that 'path' takes."""

    sources = ("path", "samples", "object_features", "view_features", "query", "context")
    inputs = ("path", "samples", "query", "context")

    def read(self, fitted: Schema | None) -> None:
        if not fitted and (self.path is None or self.query is not None or self.context is not None):
            raise InputError("Give the samples to fit with --data.path. --data.query and context are for lsm.predict.")
        layout = self.table_format()
        features = self.feature_columns or (fitted or {}).get("features")
        columns = sources.Columns(self.object_column, self.view_columns, self.group_column, self.id_column, features)
        if fitted and self.view_columns is None and not fitted["view_columns"][0].lower().startswith("view"):
            columns = columns._replace(views=fitted["view_columns"])
        found, bare = [], columns._replace(group=None)
        if self.path is not None:
            found.append(sources.read_samples(self.path, "--data.path", layout, columns, self.pattern, self.samples))
        main_rows = sum(len(part.table) for part in found)
        if self.context is not None:
            found.append(
                sources.read_samples(self.context, "--data.context", layout, bare._replace(id=None), self.pattern)
            )
        if self.query is not None:
            found.append(sources.read_pairs(self.query, "--data.query", layout, bare))
        if not found:
            raise InputError("Give --data.query, --data.path or --data.context.")
        keys = {"object": [self.object_column], "view": self.view_columns or ["view"]}
        tables = {
            kind: sides.read_feature_table(source, f"--data.{kind}_features", layout, keys[kind])
            for kind, source in (("object", self.object_features), ("view", self.view_features))
            if source is not None
        }
        self.arrange(found, fitted, tables, self.view_period)

        objects, views = self.objects.of_row[:main_rows], self.views.of_row[:main_rows]
        groups = found[0].table.keys(found[0].group_column) if found[0].group_column else None
        known = self.objects.features[objects[:: 1 + main_rows // 1000]], self.views.features[np.unique(views)]
        self.fingerprint = fingerprint(
            [
                self.content.samples[:main_rows].numpy(),
                objects,
                views,
                groups,
                *(part.numpy().round(4) for part in known),
            ]
        )
        if fitted and len(self.content.samples):
            self._check_units(fitted)
        self.split = np.full(len(self.content.samples), CONTEXT)
        if main_rows:
            self.split[:main_rows] = self._split(objects, views, groups, fitted)
        self.finish(fitted)

    def _split(self, objects: NDArray, views: NDArray, groups: NDArray | None, fitted: Schema | None) -> NDArray:
        pairs = objects * len(self.views.names) + views
        learned = {kind: not self.schema[kind]["observed"] for kind in ("object", "view")}
        if fitted and self.is_new(fitted):
            has_context = np.isin(objects, self.objects.of_row[len(objects) : len(self.content.samples)])
            known = (objects < fitted["object"]["count"]) | has_context | (not learned["object"])
            split = holdout.add_context(np.where(known, TRAIN, TEST), objects, pairs, self.seed)
            return np.where(split == TRAIN, TEST, split)
        units = {"pairs": pairs, "views": views, "objects": objects}[self.hold_out] if groups is None else groups
        unit = self.hold_out if groups is None else "groups"
        split = split_groups(units, self.val_fraction, self.test_fraction, self.seed, unit)
        if unit == "pairs":
            return holdout.keep_predictable(split, pairs, [objects] * learned["object"] + [views] * learned["view"])
        if learned["view"]:
            holdout.require_trained_views(split, views, self.views.names)
        return holdout.add_context(split, objects, pairs, self.seed) if learned["object"] else split

    def _check_units(self, fitted: Schema) -> None:
        """Images from 0 to 1 given to a model of images from 0 to 255, or the reverse, would give nonsense."""
        samples = self.content.samples[:200].double().nan_to_num()
        new, old = float(samples.abs().max()), max(map(abs, fitted["range"]))
        if samples.ndim == 4 and new and not old / 30 < new < old * 30:
            raise InputError(
                f"{self.found[0].table.name} has values up to {new:.4g}, but the model was fitted to values up to "
                f"{old:.4g}. Give them in the same units."
            )


def _periods(given: Any, columns: list[str]) -> list[float | None]:
    periods = given if isinstance(given, list) else [given] * len(columns)
    if len(periods) != len(columns):
        raise InputError(f"--data.view_period needs an entry, or null, for each of {listing(columns)}.")
    return periods
