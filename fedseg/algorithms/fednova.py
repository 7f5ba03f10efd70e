"""FedNova (Wang et al. 2020): updates are normalized, so a client's weight does not grow with its step count."""

from collections.abc import Sequence

from fedseg.algorithms.base import Update
from fedseg.algorithms.fedavgm import FedAvgM
from fedseg.support.settings import BelowOne


class FedNova(FedAvgM):
    """D = sum(p_k a_k) sum(p_k D_k / a_k), followed by FedAvgM's server step.

    a_k is `Update.step_mass`: the paper's ||a_k||_1 times the local learning rate. sum(p_k a_k) stands for tau_eff.
    """

    name: str = "fednova"
    momentum: BelowOne = 0.0
    """The server momentum, as in FedAvgM."""

    def weights(self, updates: Sequence[Update]) -> list[float]:
        pairs = list(zip(super().weights(updates), updates, strict=True))
        mean_step_mass = sum(fraction * update.step_mass for fraction, update in pairs)
        return [fraction * mean_step_mass / update.step_mass for fraction, update in pairs]
