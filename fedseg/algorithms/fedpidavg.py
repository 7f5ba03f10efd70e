"""FedPIDAvg (Mächler et al. 2023): aggregation weights from the data size, the loss decrease and the loss integral."""

from collections.abc import Sequence

from fedseg.algorithms.base import Algorithm, Update, normalize_weights
from fedseg.support.settings import NonNegative, Positive


class FedPIDAvg(Algorithm):
    """w_k = alpha p_k + beta d_k / sum(d) + gamma m_k / sum(m), renormalized if no client's loss decreased."""

    name: str = "fedpidavg"
    alpha: Positive = 0.45
    """The weight of the data-size term p_k."""
    beta: NonNegative = 0.45
    """The weight of the derivative term d_k = max(previous loss - current loss, 0)."""
    gamma: NonNegative = 0.1
    """The weight of the integral term m_k, the sum of the client's last 6 losses."""

    def weights(self, updates: Sequence[Update]) -> list[float]:
        terms = (
            (self.alpha, super().weights(updates)),
            (self.beta, [max(update.losses[-2:][0] - update.losses[-1], 0) for update in updates]),
            (self.gamma, [sum(update.losses[-6:]) for update in updates]),
        )
        scaled = [[factor * value for value in normalize_weights(term)] for factor, term in terms if sum(term) > 0]
        return normalize_weights(map(sum, zip(*scaled, strict=True)))
