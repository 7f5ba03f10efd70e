"""Ditto (Li et al. 2021): each client also trains a personalized model, regularized toward the global model."""

from fedseg.algorithms.base import Algorithm, LocalRound
from fedseg.algorithms.context import AlgorithmState
from fedseg.support.settings import NonNegative
from fedseg.tensors import Tensors

_PERSONAL_MODEL_KEY = "own"  # stored in checkpoints


class Ditto(Algorithm):
    """The global model x is FedAvg's. The personalized model v_k minimizes F_k(v_k) + lambda / 2 |v_k - x|^2.

    v_k is initialized to the first x that client k receives, and is never sent. It doubles the client's steps.
    """

    name: str = "ditto"
    pull: NonNegative = 0.1
    """lambda: the weight of the proximal term. At 0, v_k trains on local data alone."""

    def train(self, local: LocalRound) -> None:
        local.take_steps()
        trained_weights = local.weights()

        local.load(local.memory.get(_PERSONAL_MODEL_KEY, local.start))
        local.take_steps("personal", adjust_gradients=self._add_proximal_gradient)
        local.memory[_PERSONAL_MODEL_KEY] = local.weights()
        local.load(trained_weights)

    def personal_model(self, memory: AlgorithmState) -> Tensors:
        return memory.get(_PERSONAL_MODEL_KEY, {})

    def _add_proximal_gradient(self, local: LocalRound) -> None:
        """Add lambda (v_k - x) to the gradient of v_k."""
        for name, gradient in local.gradients().items():
            gradient.add_(local.parameters[name] - local.start[name], alpha=self.pull)
