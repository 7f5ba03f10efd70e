"""FedCostWAvg (Mächler et al. 2022): a client's aggregation weight grows with the relative decrease of its loss."""

from collections.abc import Sequence

from fedseg.algorithms.base import Algorithm, Update, normalize_weights
from fedseg.support.settings import Probability


class FedCostWAvg(Algorithm):
    """w_k = alpha p_k + (1 - alpha) r_k / sum(r), with r_k = previous loss / current loss. Round 1 is FedAvg."""

    name: str = "fedcostwavg"
    alpha: Probability = 0.5
    """The weight of the data-size term. At 1 this is FedAvg."""

    def weights(self, updates: Sequence[Update]) -> list[float]:
        sizes = super().weights(updates)
        if all(len(update.losses) == 1 for update in updates):
            return sizes
        # A client in its first round has a ratio of 1.
        ratios = [max(update.losses[-2:][0], 1e-12) / max(update.losses[-1], 1e-12) for update in updates]
        pairs = zip(sizes, normalize_weights(ratios), strict=True)
        return [self.alpha * size + (1 - self.alpha) * ratio for size, ratio in pairs]
