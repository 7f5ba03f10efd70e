"""Step allocation, client selection and the simulated clock."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedseg.config import load_experiment
from fedseg.config.schema import SelectionSettings, TrainingSettings
from fedseg.federation.scheduling import (
    DOWNLOAD,
    WEEK_SECONDS,
    allocate_steps,
    apportion_steps,
    compute_convergence_score,
    estimate_mean_batches_per_step,
    estimate_total_steps,
    select_clients,
    simulate_client_duration,
)
from fedseg.federation.state import TrainingState


@given(st.lists(st.integers(1, 500), min_size=1, max_size=30), st.integers(1, 20))
def test_apportioned_steps_sum_to_the_total_and_follow_case_counts(case_counts, steps):
    step_counts = apportion_steps(steps * len(case_counts), case_counts)
    assert sum(step_counts) == steps * len(case_counts)
    assert min(step_counts) >= 1
    assert all(
        count < steps * len(case_counts) * case_count / sum(case_counts) + 1
        for count, case_count in zip(step_counts, case_counts, strict=True)
    )


def test_step_allocation_follows_local_work():
    def get_step_counts(state=None, **settings):
        return allocate_steps([2, 6], TrainingSettings(steps=4, **settings), state or TrainingState())

    assert (
        get_step_counts(local_work="equal"),
        get_step_counts(local_work="size"),
        get_step_counts(local_work="epochs", epochs=1.5),
    ) == (
        [4, 4],
        [2, 6],
        [2, 5],
    )
    assert get_step_counts(local_work="adaptive_epochs", epochs=8.0) == [1, 3]
    assert get_step_counts(TrainingState(first_loss=4, last_loss=1), local_work="adaptive_epochs", epochs=8.0) == [
        4,
        12,
    ]


def select_rounds(round_count, durations=(1,) * 10, **settings):
    return [
        select_clients(SelectionSettings(**settings), durations, 0, round_number)
        for round_number in range(1, round_count + 1)
    ]


def test_selection_by_window_fraction_and_time_limit():
    window = select_rounds(10, method="window")
    assert Counter(client for selected in window[:5] for client in selected) == dict.fromkeys(range(10), 1)
    assert window[:5] != window[5:]
    sample = select_rounds(5, method="fraction", fraction=0.3)
    assert sample == select_rounds(5, method="fraction", fraction=0.3)
    assert {len(set(selected)) for selected in sample} == {3}
    assert len(set(map(tuple, sample))) > 1
    assert select_rounds(1, (5, 50, 9), method="time_limit", seconds=10.0) == [[0, 2]]
    assert select_rounds(1, (50, 20, 90), method="time_limit", seconds=10.0) == [[1]]


def test_simulated_durations_span_the_fets_profiles():
    rng = np.random.default_rng(0)
    means = [np.mean([DOWNLOAD.sample_seconds(quantile, rng) for _ in range(1000)]) for quantile in (0, 0.5, 1)]
    assert means == pytest.approx([13.06, 98.92, 217.41], rel=0.03)


def test_selected_client_adds_training_a_second_validation_and_the_upload():
    def simulate_duration(patch_count=0, validation_count=0, is_remote=False):
        return simulate_client_duration(0, 3, 1, patch_count, validation_count, is_remote)

    assert simulate_duration() == (0, 0)
    assert simulate_duration(patch_count=10) == (0, pytest.approx(10 * simulate_duration(patch_count=1).selected))
    assert simulate_duration(validation_count=1).selected == 2 * simulate_duration(validation_count=1).idle > 0
    assert simulate_duration(is_remote=True).selected > simulate_duration(is_remote=True).idle > 0


def test_convergence_score_is_the_mean_best_dice_over_a_week():
    assert compute_convergence_score(
        [(WEEK_SECONDS / 4, 0.4), (WEEK_SECONDS / 2, 0.3), (WEEK_SECONDS * 0.75, 0.8), (WEEK_SECONDS * 2, 1.0)]
    ) == pytest.approx(0.4)
    assert compute_convergence_score([]) is None


@pytest.mark.parametrize("mode", ["federated", "centralized"])
def test_dp_sgd_takes_one_batch_per_sampled_patient_in_any_mode(mode):
    settings = {"mode": mode, "privacy": {"epsilon": 8, "sampling_rate": 0.25}, "training": {"rounds": 5, "steps": 2}}
    experiment = load_experiment("quick", settings)
    batches = estimate_total_steps([12, 28], experiment) * estimate_mean_batches_per_step([12, 28], experiment)
    assert batches == 5 * 2 * 0.25 * 40
