"""Each algorithm's update rule on a model of three numbers, against analytic results."""

import math

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

from fedseg import FedsegError
from fedseg.algorithms import ALGORITHMS, Algorithm, LocalRound, ServerState, Update
from fedseg.algorithms.aggregation import (
    aggregate_updates,
    has_static_weights,
    requires_individual_updates,
    requires_losses,
)

X = [1.0, 2.0, 3.0]
# With 1 and 3 cases, their weighted mean D is (1, 3, -1).
DELTAS = ([4.0, 0.0, 2.0], [0.0, 4.0, -2.0])


def build_update(delta, cases, losses=(1.0,), step_mass=1.0, **groups):
    tensors = {"delta": {"w": torch.tensor(delta), **groups.pop("buffers", {})}, **groups}
    return Update("client", cases, 1, step_mass, losses, lambda: tensors)


def build_two_updates(losses=((1.0,), (1.0,)), step_masses=(1.0, 1.0)):
    return [build_update(*fields) for fields in zip(DELTAS, (1, 3), losses, step_masses, strict=True)]


def create_state(x=X, **buffers):
    return ServerState({"w": torch.tensor(x)}, buffers, total_clients=2, total_cases=4)


def compute_change(name, updates=None, round_count=1, **settings):
    """Return x' - x after `round_count` rounds of the algorithm `name`."""
    state = create_state()
    for _ in range(round_count):
        aggregate_updates(ALGORITHMS[name](**settings), updates or build_two_updates(), state)
    return pytest.approx((state.parameters["w"] - torch.tensor(X)).tolist(), abs=1e-4)


def mix_deltas(first_weight, second_weight):
    return [first_weight * a + second_weight * b for a, b in zip(*DELTAS, strict=True)]


def test_fedavg():
    assert compute_change("fedavg") == [1, 3, -1]
    assert compute_change("fedavg", weighting="uniform") == [2, 2, 0]


def test_fedavgm():
    assert compute_change("fedavgm", round_count=2, momentum=0.5, learning_rate=2.0) == [5, 15, -5]  # 2 (1 + 1.5) D
    assert compute_change("fedavgm", round_count=2, momentum=0.5, nesterov=True) == [
        3.25,
        9.75,
        -3.25,
    ]  # (1.5 + 1.75) D


def test_fedadam_and_fedyogi():
    settings = {"learning_rate": 1.0, "beta1": 0.5, "beta2": 0.75, "tau": 0.5}
    # m is D/2, then 3D/4. v is D^2/4, then 7D^2/16 under Adam and D^2/2 under Yogi.
    for name, second in (("fedadam", 7 / 16), ("fedyogi", 1 / 2)):
        expected = [d / 2 / (abs(d) / 2 + 0.5) + 0.75 * d / (abs(d) * math.sqrt(second) + 0.5) for d in (1, 3, -1)]
        assert compute_change(name, round_count=2, **settings) == expected


def test_fednova():
    assert compute_change("fednova", build_two_updates(step_masses=(1.0, 5.0))) == mix_deltas(
        1, 0.6
    )  # the mean mass is 4


def test_fedcostwavg():
    assert compute_change("fedcostwavg", build_two_updates(((3.0, 1.0), (2.0, 2.0)))) == mix_deltas(
        0.5, 0.5
    )  # ratios 3 and 1


def test_fedpidavg():
    improving = build_two_updates(((9.0, 1.0, 1.0, 1.0, 1.0, 1.5, 0.5), (1.0, 1.0)))  # decreases 1 and 0; sums 6 and 2
    assert compute_change("fedpidavg", improving) == mix_deltas(0.1125 + 0.45 + 0.075, 0.3375 + 0.025)
    assert compute_change("fedpidavg", build_two_updates(((1.0, 2.0), (0.5, 0.5)))) == mix_deltas(
        0.1875 / 0.55, 0.3625 / 0.55
    )


def test_simagg_and_regagg():
    # The sums 0, 1 and 5 lie 2, 1 and 3 from their mean, so u is (3, 6, 2) / 11; p is (1, 1, 2) / 4.
    updates = [build_update([0.0, 0, 0], 1), build_update([1.0, 0, 0], 1), build_update([0.0, 5, 0], 2)]
    assert compute_change("simagg", updates) == [(6 / 11 + 1 / 4) / 2, 5 * (2 / 11 + 1 / 2) / 2, 0]
    assert compute_change("regagg", updates) == [6 / 13, 5 * 4 / 13, 0]


def test_fedprox():
    weight = torch.tensor([3.0, 2.0, 1.0])
    weight.grad = torch.ones(3)
    ALGORITHMS["fedprox"](mu=0.5).adjust_gradients(LocalRound({"w": weight}, {"w": torch.tensor(X)}, {}, 1))
    assert weight.grad.tolist() == [2, 1, 0]


def test_fedbn_finds_norms_by_type():
    network = torch.nn.ModuleDict({"norm": torch.nn.Conv3d(1, 1, 1), "x": torch.nn.BatchNorm3d(1)})
    tensors = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
    assert ALGORITHMS["fedbn"]().personal(network) == {f"x.{name}" for name in tensors}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("fedavgm", {"momentum": 0.0}),
        ("fednova", {}),
        ("fedcostwavg", {}),
        ("fedpidavg", {"gamma": 0.0}),
        ("regagg", {}),
    ],
)
def test_reduces_to_fedavg(name, settings):
    assert compute_change(name, **settings) == [1, 3, -1]


def minimize_quadratic(name):
    """Return w after each client k runs 10 SGD steps per round on a_k (w - b_k)^2 / 2. The pooled optimum is 12/13."""
    algorithm, state, memories = ALGORITHMS[name](), create_state([0.0]), [{}, {}]
    for _ in range(60):
        updates, start = [], state.parameters["w"].clone()
        for index, (cases, curvature, center) in enumerate(((1, 1.0, 0.0), (3, 4.0, 1.0))):
            weight = start.clone()
            local = LocalRound({"w": weight}, {"w": start}, algorithm.broadcast(state), 10, memories[index])
            for _ in range(10):
                weight.grad = curvature * (weight - center)
                algorithm.adjust_gradients(local)
                weight -= 0.1 * weight.grad
            updates.append(build_update((weight - start).tolist(), cases, **algorithm.finish(local)))
            memories[index] = local.memory
        aggregate_updates(algorithm, updates, state)
    return state.parameters["w"].item()


def test_scaffold_reaches_the_pooled_optimum_where_fedavg_drifts():
    assert minimize_quadratic("scaffold") == pytest.approx(12 / 13, abs=1e-4)
    assert abs(minimize_quadratic("fedavg") - 12 / 13) > 0.05


def test_scaffold_weights_a_control_variate_by_its_fraction_of_all_cases():
    state = create_state()
    aggregate_updates(
        ALGORITHMS["scaffold"](), [build_update(DELTAS[0], 1, control={"w": torch.full((3,), 8.0)})], state
    )
    assert state.memory["control"]["w"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_buffers_get_the_weighted_mean_so_variances_stay_positive(name):
    state = create_state(variance=torch.tensor(1.0), count=torch.tensor(0))
    for _ in range(3):
        variance = state.buffers["variance"].item()
        updates = [
            build_update(
                delta,
                cases,
                (2.0, loss),
                loss,
                control={"w": torch.zeros(3)},
                buffers={"variance": torch.tensor(client_variance - variance), "count": torch.tensor(steps)},
            )
            for delta, cases, loss, client_variance, steps in zip(
                DELTAS, (1, 3), (1.0, 0.5), (0.05, 0.01), (1, 4), strict=True
            )
        ]
        aggregate_updates(ALGORITHMS[name](), updates, state)
        assert state.buffers["variance"].item() == pytest.approx(0.02, abs=1e-6)
    assert (state.buffers["count"].item(), state.buffers["count"].dtype) == (9, torch.int64)


def test_negative_weight_is_rejected_before_the_model_changes():
    class Negative(Algorithm):
        def weights(self, updates):
            return [2.0, -1.0]

    state = create_state()
    with pytest.raises(FedsegError, match="weights"):
        aggregate_updates(Negative(), build_two_updates(), state)
    assert state.parameters["w"].tolist() == X


def test_fedavg_matches_flower():
    rng, cases = np.random.default_rng(0), (3, 64, 11, 17)
    x, models = rng.standard_normal(50, np.float32), rng.standard_normal((4, 50), np.float32)
    replies = [
        RecordDict({"a": ArrayRecord([y]), "m": MetricRecord({"n": n})}) for y, n in zip(models, cases, strict=True)
    ]
    state = create_state(x.tolist())
    aggregate_updates(
        Algorithm(), [build_update((y - x).tolist(), n) for y, n in zip(models, cases, strict=True)], state
    )
    np.testing.assert_allclose(
        state.parameters["w"], aggregate_arrayrecords(replies, "n").to_numpy_ndarrays()[0], atol=1e-6
    )


@pytest.mark.parametrize(
    ("name", "strategy_class", "settings"),
    [("fedavgm", strategy.FedAvgM, {"server_momentum": 0.5}), ("fedyogi", strategy.FedYogi, {"eta": 0.01})],
)
def test_server_optimizers_match_flower(name, strategy_class, settings):
    rng, state, x = np.random.default_rng(0), create_state(), np.array(X)
    flower = strategy_class(initial_parameters=ndarrays_to_parameters([x]), **settings)
    for round_number in range(1, 5):
        pairs = list(zip(rng.standard_normal((2, 3)), (1, 3), strict=True))
        results = [(None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters([x + d]), n, {})) for d, n in pairs]
        (x,) = parameters_to_ndarrays(flower.aggregate_fit(round_number, results, [])[0])
        aggregate_updates(ALGORITHMS[name](), [build_update(delta.tolist(), cases) for delta, cases in pairs], state)
        np.testing.assert_allclose(state.parameters["w"], x, atol=1e-5)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_probe_finds_what_the_aggregation_weights_depend_on(name):
    algorithm = ALGORITHMS[name]()
    uses_losses, uses_tensors = name in ("fedcostwavg", "fedpidavg"), name in ("simagg", "regagg")
    assert requires_losses(algorithm) == uses_losses
    assert requires_individual_updates(algorithm) == uses_tensors
    assert has_static_weights(algorithm) == (not uses_losses and not uses_tensors)
