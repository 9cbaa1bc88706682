"""SQUAREM (Varadhan and Roland, 2008), a pass at a time, with an objective that never falls."""

import dataclasses
import math

import torch
from torch import Tensor

FIRST_LIMIT, GROWTH = 4.0, 4.0


@dataclasses.dataclass
class Squarem:
    """After two EM steps, leap along the parabola through their three points, and keep it if it is better."""

    objective: float = -math.inf  # At the latest point that was kept.
    gain: float = math.inf  # Over the latest whole cycle.
    cycle_start: float = -math.inf
    limit: float = FIRST_LIMIT  # Of a leap's length.
    earlier: Tensor | None = None  # The point before the present one, in mid-cycle.
    fallback: Tensor | None = None  # The plain EM step, while a leap is on trial.

    def advance(self, point: Tensor, objective: float, stepped: Tensor) -> Tensor:
        """Take the objective at `point` and the EM step from it. Return the next point to evaluate."""
        if self.fallback is not None:
            fallback, self.fallback = self.fallback.to(point), None
            if not (objective >= self.objective and stepped.isfinite().all()):
                self.limit = max(FIRST_LIMIT, self.limit / GROWTH**2)
                return fallback
            self.objective = objective
            return stepped
        self.objective = objective
        if self.earlier is None:
            self.gain, self.cycle_start, self.earlier = objective - self.cycle_start, objective, point
            return stepped
        start, self.earlier, self.fallback = self.earlier.to(point), None, stepped
        slope, bend = point - start, stepped - 2 * point + start
        length = float(torch.nan_to_num(slope.norm() / bend.norm(), nan=1.0).clamp(1, self.limit))
        self.limit *= GROWTH if length == self.limit else 1
        return start + 2 * length * slope + length**2 * bend

    def safe(self, point: Tensor) -> Tensor:
        """Return the best point known to be good: `point`, unless that is a leap on trial."""
        return point if self.fallback is None else self.fallback.to(point)
