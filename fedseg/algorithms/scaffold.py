"""SCAFFOLD (Karimireddy et al. 2020): control variates correct client drift, at twice the communication cost."""

from typing import ClassVar

from fedseg.algorithms.base import Algorithm, LocalRound, ServerState
from fedseg.tensors import Groups


class Scaffold(Algorithm):
    """Adds c - c_k to each local gradient; c' = c + sum(q_k (c_k' - c_k)), with q_k = p_k over all clients.

    c is the server's control variate and c_k the client's. c_k' is the round's mean uncorrected gradient, because the
    paper's option II, c_k - c + (x - y_k) / (steps * learning rate), equals that mean only for SGD without momentum.
    """

    name: str = "scaffold"
    also_sends: ClassVar[tuple[str, ...]] = ("control",)

    def broadcast(self, state: ServerState) -> Groups:
        return {"control": state.slot("control")}

    def adjust_gradients(self, local: LocalRound) -> None:
        client_control = local.slot("control")
        mean_gradients = local.slot("mean_gradient")
        for name, gradient in local.gradients().items():
            mean_gradients[name].add_(gradient, alpha=1 / local.steps)
            gradient += local.received["control"][name] - client_control[name]

    def finish(self, local: LocalRound) -> Groups:
        old_control = local.slot("control")
        new_control = local.slot("mean_gradient")
        local.memory = {"control": new_control}
        return {"control": {name: new_control[name] - old_control[name] for name in new_control}}

    def absorb(self, sums: Groups, state: ServerState) -> None:
        for name, control in state.slot("control").items():
            control += sums["control"][name]
