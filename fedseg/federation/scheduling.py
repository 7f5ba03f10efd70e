"""Configure a round: client selection, local step counts, and its duration on a simulated clock like that of FeTS."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from fedseg.config.schema import Experiment, SelectionSettings, TrainingSettings
from fedseg.errors import FedsegError
from fedseg.federation.context import RunContext, TrainingClient
from fedseg.federation.messages import TrainRequest
from fedseg.federation.state import TrainingState
from fedseg.support.seeding import derive_rng
from fedseg.training.optimizer import compute_learning_rates

WEEK_SECONDS = 604_800.0
# Unlabeled cases train after this fraction of the rounds. Earlier pseudo-labels would reinforce the model's errors.
_WARM_UP_FRACTION = 0.3


class RoundConfig(NamedTuple):
    requests: list[TrainRequest]
    """One for each selected client, in client order."""
    simulated_seconds: float


def configure_round(context: RunContext, state: TrainingState) -> RoundConfig:
    """Select the clients of round `state.round`, and return their requests and the round's simulated duration."""
    experiment = context.experiment
    labeled_steps, unlabeled_steps = _allocate_client_steps(context, state)
    step_counts = [sum(counts) for counts in zip(labeled_steps, unlabeled_steps, strict=True)]
    withdrawn = set(context.manifest.list_clients()) - set(context.list_clients())
    clients = [client for client in context.training_clients if client.name not in withdrawn]
    if not any(client.cases for client in clients):
        raise FedsegError(f"Round {state.round} has no client with labeled training cases: all have withdrawn.")
    clients = [client for client in clients if step_counts[client.index]]
    durations = [_get_client_duration(context, client, state.round, step_counts[client.index]) for client in clients]
    selection = experiment.selection if context.is_federated else SelectionSettings()
    positions = select_clients(selection, [duration.selected for duration in durations], experiment.seed, state.round)
    selected_indices = {clients[position].index for position in positions}
    requests = [
        TrainRequest(
            client=client.name,
            group_index=group.index,
            round=state.round,
            client_index=client.index,
            state_round=state.memory_rounds.get(client.index),
            step_count=step_counts[client.index],
            unlabeled_fraction=unlabeled_steps[client.index] / step_counts[client.index],
        )
        for group in context.groups
        for client in group.clients
        if client.index in selected_indices
    ]
    seconds = max(
        duration.selected if index in positions else duration.idle for index, duration in enumerate(durations)
    )
    return RoundConfig(requests, seconds)


def select_clients(selection: SelectionSettings, seconds: Sequence[float], seed: int, round_number: int) -> list[int]:
    """Return the sorted indices of a round's clients. `seconds` is each client's duration on the simulated clock."""
    client_count = len(seconds)
    selected_count = max(round(selection.fraction * client_count), 1)
    match selection.method:
        case "all":
            return list(range(client_count))
        case "time_limit":
            return [index for index, duration in enumerate(seconds) if duration <= max(selection.seconds, min(seconds))]
        case "fraction":
            indices = derive_rng(seed, "selection", round_number).permutation(client_count)[:selected_count]
        case "window":
            cycle, window_index = divmod(round_number - 1, math.ceil(client_count / selected_count))
            start = min(window_index * selected_count, client_count - selected_count)
            indices = derive_rng(seed, "selection", cycle).permutation(client_count)[start : start + selected_count]
    return sorted(map(int, indices))


def count_selected_clients(selection: SelectionSettings, client_count: int) -> int:
    """Return how many of `client_count` clients train in a round. Under a time limit, that is an upper bound."""
    return len(select_clients(selection, [0.0] * client_count, seed=0, round_number=1)) if client_count else 0


def allocate_steps(case_counts: Sequence[int], training: TrainingSettings, state: TrainingState) -> list[int]:
    """Return each client's number of local steps under `training.local_work`, given its number of training cases."""
    match training.local_work:
        case "equal":
            return [training.steps] * len(case_counts)
        case "size":
            return apportion_steps(training.steps * len(case_counts), case_counts)
        case "epochs":
            epochs = training.epochs
        case "adaptive_epochs":
            first_loss, last_loss = state.first_loss, state.last_loss
            epochs = math.ceil(training.epochs * math.sqrt(last_loss / first_loss)) if first_loss and last_loss else 1
    return [math.ceil(epochs * case_count / training.batch) for case_count in case_counts]


def apportion_steps(total_steps: int, case_counts: Sequence[int]) -> list[int]:
    """Divide `total_steps` in proportion to `case_counts`, by largest remainder and with at least one step each."""
    quotas = np.array(case_counts) * total_steps / sum(case_counts)
    step_counts = np.ones(len(case_counts), int)
    for _ in range(total_steps - len(case_counts)):
        step_counts[np.argmax(quotas - step_counts)] += 1
    return [int(step_count) for step_count in step_counts]


def _allocate_client_steps(context: RunContext, state: TrainingState) -> tuple[list[int], list[int]]:
    """Return each TrainingClient's step counts for its labeled cases and for its unlabeled cases.

    The latter are additional, so that the labeled cases train exactly as long as they would alone.
    """
    clients = context.training_clients
    case_counts = Counter(case.client for client in clients for case in client.cases)
    step_counts = iter(_get_step_counts(list(case_counts.values()), context.experiment, state))
    labeled_steps = [next(step_counts) if client.cases else 0 for client in clients]
    is_warming_up = state.round <= _count_warm_up_rounds(context.experiment.training)
    steps_per_case = 0 if is_warming_up else sum(labeled_steps) / case_counts.total()
    return labeled_steps, [math.ceil(steps_per_case * client.unlabeled_equivalent) for client in clients]


def _count_warm_up_rounds(training: TrainingSettings) -> int:
    return math.ceil(_WARM_UP_FRACTION * training.rounds)


def estimate_client_steps(context: RunContext) -> list[int]:
    """Return each TrainingClient's step count in the entire run, if all clients train in every round."""
    training = context.experiment.training
    step_counts = zip(*_allocate_client_steps(context, TrainingState(round=training.rounds)), strict=True)
    later_round_count = training.rounds - _count_warm_up_rounds(training)
    return [labeled * training.rounds + unlabeled * later_round_count for labeled, unlabeled in step_counts]


def _get_step_counts(case_counts: Sequence[int], experiment: Experiment, state: TrainingState) -> list[int]:
    """Return the step count of each TrainingClient. In centralized mode, one takes the steps of all clients."""
    step_counts = allocate_steps(case_counts, experiment.training, state)
    if experiment.mode != "centralized":
        return step_counts
    # A DP-SGD step samples a fraction of the patients, so one pooled step is as large as one step at every client.
    return [experiment.training.steps if experiment.privacy.epsilon else sum(step_counts)]


def estimate_total_steps(case_counts: Sequence[int], experiment: Experiment) -> int:
    """Return a run's total step count if, in every round, all clients take the steps of the first round."""
    return sum(_get_step_counts(case_counts, experiment, TrainingState())) * experiment.training.rounds


def estimate_mean_batches_per_step(case_counts: Sequence[int], experiment: Experiment) -> float:
    """Return the expected number of batches in a step, averaged over clients with `case_counts` training cases."""
    counts = [sum(case_counts)] if experiment.mode == "centralized" else case_counts
    return fmean(_estimate_batches_per_step(case_count, experiment) for case_count in counts)


def _estimate_batches_per_step(case_count: int, experiment: Experiment) -> float:
    """Return 1 or, under DP-SGD, which runs one batch per sampled patient, the expected sample of `case_count`."""
    return experiment.privacy.sampling_rate * case_count if experiment.privacy.epsilon else 1


def compute_step_mass(
    training: TrainingSettings, round_number: int, step_count: int, velocity: float
) -> tuple[float, float]:
    """Return how far `step_count` optimizer steps move a weight whose gradient is always 1, and the next `velocity`.

    `velocity` is that weight's Nesterov momentum buffer at the start of round `round_number`.
    """
    # For a constant gradient, Adam's step equals the learning rate.
    momentum = training.momentum if training.optimiser == "sgd" else 0.0
    step_mass = 0.0
    for learning_rate in compute_learning_rates(training, round_number, step_count):
        velocity = momentum * velocity + 1
        step_mass += learning_rate * (1 + momentum * velocity)
    return step_mass, velocity if training.keep_momentum else 0.0


class _DurationProfile(NamedTuple):
    """The mean duration of one operation, in seconds, across the FeTS challenge's client profiles."""

    minimum: float
    median: float
    maximum: float
    relative_std: float

    def sample_seconds(self, quantile: float, rng: np.random.Generator) -> float:
        """Sample a duration for a client at `quantile`, from 0 for the fastest profile to 1 for the slowest."""
        mean = np.exp(np.interp(quantile, (0, 0.5, 1), np.log(self[:3])))
        return max(float(rng.normal(mean, self.relative_std * mean)), 1.0)


TRAIN_CASE = _DurationProfile(1.80, 5.81, 20.66, 0.034)
VALIDATE_CASE = _DurationProfile(9.69, 15.34, 40.24, 0.051)
DOWNLOAD = _DurationProfile(13.06, 98.92, 217.41, 0.22)
UPLOAD = _DurationProfile(20.0, 151.06, 430.95, 0.12)


class ClientDuration(NamedTuple):
    """A client's simulated seconds in one round."""

    idle: float
    """If it is not selected. It still downloads and validates the global model."""
    selected: float


def simulate_client_duration(
    seed: int, client_index: int, round_number: int, patch_count: int, validation_count: int, is_remote: bool
) -> ClientDuration:
    """Sample how long a client takes to train on `patch_count` patches and validate on `validation_count` cases.

    A patch counts as one training case. Only a client that `is_remote` spends time on transfers.
    """
    compute_quantile, network_quantile = derive_rng(seed, "profile", client_index).random(2)
    rng = derive_rng(seed, "clock", client_index, round_number)
    training = patch_count * TRAIN_CASE.sample_seconds(compute_quantile, rng)
    validation = validation_count * VALIDATE_CASE.sample_seconds(compute_quantile, rng)
    download = DOWNLOAD.sample_seconds(network_quantile, rng) if is_remote else 0.0
    upload = UPLOAD.sample_seconds(network_quantile, rng) if is_remote else 0.0
    return ClientDuration(download + validation, download + 2 * validation + training + upload)


def _get_client_duration(
    context: RunContext, client: TrainingClient, round_number: int, step_count: int
) -> ClientDuration:
    """Return the simulated duration of `client`'s round with `step_count` steps."""
    experiment = context.experiment
    client_name = None if experiment.mode == "centralized" else client.name
    batch_count = step_count * _estimate_batches_per_step(len(client.cases), experiment)
    patch_count = round(batch_count * experiment.training.batch)
    validation_count = len(context.manifest.select_cases(client_name, "validation"))
    return simulate_client_duration(
        experiment.seed, client.index, round_number, patch_count, validation_count, context.is_federated
    )


def compute_convergence_score(validations: Iterable[tuple[float, float]]) -> float | None:
    """Return the FeTS convergence score: the mean of the best Dice so far over one simulated week.

    `validations` are (simulated seconds, Dice) pairs in chronological order. Without any, the result is None.
    """
    score = None
    best_dice = 0.0
    for seconds, dice in validations:
        score = (score or 0.0) + max(dice - best_dice, 0) * max(1 - seconds / WEEK_SECONDS, 0)
        best_dice = max(best_dice, dice)
    return score
