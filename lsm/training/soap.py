"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradient covariances."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
MEMORY = 0.99
EPSILON = 1e-8


class Soap(torch.optim.Optimizer):
    """For small networks that must fit to many digits. A vector is treated as a one-row matrix.

    The bases start as the identity and are recomputed every `refresh_steps` steps.
    """

    def __init__(self, params: Iterable[Any], lr: float, refresh_steps: int = 25):
        defaults = {"lr": lr, "base_lr": lr, "refresh_steps": refresh_steps}
        super().__init__(params, {"rotate": True, **defaults})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._step(weight, weight.grad, group)

    def _step(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        rotate = group["rotate"] and weight.ndim == 2
        if not state:
            state.update(count=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
            for side, size in zip(("left", "right"), weight.shape if rotate else (), strict=False):
                state[side] = torch.eye(size).to(weight)
                state[f"{side}_covariance"] = weight.new_zeros(size, size)
        state["count"] += 1
        count, mean, square = state["count"], state["mean"], state["square"]
        rate = group["lr"] * math.sqrt(1 - MEMORY**count) / (1 - MOMENTUM**count)
        mean.lerp_(gradient, 1 - MOMENTUM)
        if not rotate:
            square.lerp_(gradient.square(), 1 - MEMORY)
            weight.addcdiv_(mean, square.sqrt().add_(EPSILON), value=-rate)
            return

        left, right = state["left"], state["right"]
        square.lerp_((left.T @ gradient @ right).square_(), 1 - MEMORY)
        direction = (left.T @ mean @ right).div_(square.sqrt().add_(EPSILON))
        weight.addmm_(left @ direction, right.T, alpha=-rate)
        state["left_covariance"].addmm_(gradient, gradient.T, beta=MEMORY)
        state["right_covariance"].addmm_(gradient.T, gradient, beta=MEMORY)
        if count % group["refresh_steps"] == 0:
            new_left, new_right = (_eigenbasis(state[f"{side}_covariance"]) for side in ("left", "right"))
            # Second moments move to the new basis as variances of independent coordinates would.
            square = (new_left.T @ left).square() @ square @ (right.T @ new_right).square()
            state.update(left=new_left, right=new_right, square=square)


def _eigenbasis(covariance: Tensor) -> Tensor:
    # A NaN is left for the check of the loss to report.
    vectors = torch.linalg.eigh(covariance.double().nan_to_num(0, 0, 0)).eigenvectors
    return vectors.to(covariance.dtype).contiguous()
