"""MOON (Li, He and Song 2021): a model-contrastive loss aligns each client's features with the global model's."""

import torch

from fedseg.algorithms.base import Algorithm
from fedseg.algorithms.context import Batch, LocalRound, NetworkOutput
from fedseg.errors import FedsegError
from fedseg.support.settings import NonNegative, Positive


class Moon(Algorithm):
    """Adds -mu log(exp(sim(z, z_glob) / tau) / (exp(sim(z, z_glob) / tau) + exp(sim(z, z_prev) / tau))) to the loss.

    sim is the cosine similarity. z, z_glob and z_prev are a patch's mean features, without a projection head, under the
    local model, x and the client's previous y_k. A client's first round has no previous y_k, and is FedAvg's.
    """

    name: str = "moon"
    mu: NonNegative = 1.0
    """The weight of the contrastive loss."""
    temperature: Positive = 0.5
    """tau."""

    def train(self, local: LocalRound) -> None:
        local.take_steps()
        local.memory["previous"] = local.weights()

    def loss(self, batch: Batch, local: LocalRound) -> torch.Tensor:
        output = local.forward(batch.scans)
        loss = local.segmentation_loss(output.logits, batch)
        if "previous" not in local.memory:
            return loss
        z = _pool_features(output)
        z_glob = _pool_features(local.forward(batch.scans, local.start))
        z_prev = _pool_features(local.forward(batch.scans, local.memory["previous"]))
        similarities = torch.stack([torch.cosine_similarity(z, z_glob), torch.cosine_similarity(z, z_prev)])
        contrastive_loss = -(similarities / self.temperature).log_softmax(dim=0)[0].mean()
        local.log("contrastive loss", contrastive_loss)
        return loss + self.mu * contrastive_loss


def _pool_features(output: NetworkOutput) -> torch.Tensor:
    """Return the spatial mean of `output.features`, with shape (B, C)."""
    if output.features is None:
        raise FedsegError("algorithm.name=moon requires a network with a Conv3d or a module named `representation`.")
    return output.features.float().flatten(2).mean(dim=2)
