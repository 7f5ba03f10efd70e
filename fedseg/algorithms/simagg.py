"""SimAgg and RegAgg (Khan et al. 2022): per-tensor aggregation weights from each client's similarity to the mean."""

from collections.abc import Sequence

import numpy as np
import torch

from fedseg.algorithms.base import DELTA, Algorithm, ServerState, Update
from fedseg.imaging.geometry import Array
from fedseg.tensors import Tensors


class SimAgg(Algorithm):
    """w_k is proportional to u_k + p_k, where the similarity weight u_k is 1 / (d_k + 1e-5), normalized to sum to 1.

    d_k is the absolute difference between the element sum of a tensor of y_k and its unweighted mean over the clients.
    """

    name: str = "simagg"

    def fold(self, updates: Sequence[Update], state: ServerState) -> Tensors:
        names = list(state.parameters)
        # The first pass keeps one number per client and tensor. x cancels in d_k, so D_k can replace y_k.
        deltas = (update.read()[DELTA] for update in updates)
        sums = np.array([[delta[name].sum(dtype=torch.float64).item() for name in names] for delta in deltas])
        similarity = 1 / (abs(sums - sums.mean(axis=0)) + 1e-5)
        weights = self.combine_weights(similarity / similarity.sum(axis=0), np.array(self.weights(updates))[:, None])
        weights /= weights.sum(axis=0)

        total = {name: torch.zeros_like(state.parameters[name]) for name in names}
        for update, client_weights in zip(updates, weights, strict=True):
            delta = update.read()[DELTA]
            for name, weight in zip(names, client_weights, strict=True):
                total[name].add_(delta[name], alpha=weight)
        return total

    def combine_weights(self, similarity: Array, size: Array) -> Array:
        """Return unnormalized w_k from u_k, `similarity` (clients, tensors), and p_k, `size` (clients, 1)."""
        return np.asarray(similarity + size)


class RegAgg(SimAgg):
    """SimAgg with w_k proportional to u_k p_k."""

    name: str = "regagg"

    def combine_weights(self, similarity: Array, size: Array) -> Array:
        return np.asarray(similarity * size)
