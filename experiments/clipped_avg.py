"""An example of a plug-in algorithm. Run it with: --set algorithm.name=experiments/clipped_avg.py:ClippedAvg"""

from collections.abc import Sequence

import torch

from fedseg.algorithms import DELTA, Algorithm, ServerState, Update
from fedseg.algorithms.base import weighted_sum
from fedseg.tensors import Tensors


class ClippedAvg(Algorithm):
    """FedAvg with each update's L2 norm clipped to `slack` times a moving average of the median norm."""

    slack: float = 2.0  # fields are settings: --set algorithm.slack=1.5

    def fold(self, updates: Sequence[Update], state: ServerState) -> Tensors:
        norms = torch.stack([compute_norm(update.read()[DELTA], state) for update in updates])
        # state.memory is saved with each checkpoint, so the run resumes exactly.
        average_norm = state.memory.setdefault("clipping", {"usual": norms.median()})["usual"]
        average_norm.lerp_(norms.median(), 0.5)
        factors = (self.slack * average_norm / norms.clamp(min=1e-12)).clamp(max=1).tolist()
        weights = [weight * factor for weight, factor in zip(self.weights(updates), factors, strict=True)]
        return weighted_sum(updates, weights, state.parameters)


def compute_norm(delta: Tensors, state: ServerState) -> torch.Tensor:
    """Return the L2 norm of the update `delta` over the global model's parameters."""
    return torch.stack([delta[name].square().sum() for name in state.parameters]).sum().sqrt()
