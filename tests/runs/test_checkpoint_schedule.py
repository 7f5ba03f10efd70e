from itertools import pairwise

import pytest

from benchmarks.speed.round_rows import list_checkpoint_rounds

FULL_SIZE_BYTES = 4_880_000_000
"""The size of one checkpoint of fets-federated."""


def compute_max_gap(rounds):
    return max(later - earlier for earlier, later in pairwise(rounds))


@pytest.mark.parametrize(("seconds", "expected_gap"), [(7, 76), (30, 60)])
def test_full_size_run_writes_under_45_gb_at_any_round_duration(seconds, expected_gap):
    rounds = list_checkpoint_rounds(0.03, 455, seconds, FULL_SIZE_BYTES)
    assert len(rounds) * FULL_SIZE_BYTES < 45e9
    assert compute_max_gap(rounds) == expected_gap


def test_write_budget_never_delays_a_checkpoint_over_an_hour():
    assert compute_max_gap(list_checkpoint_rounds(0.03, 455, 600, FULL_SIZE_BYTES)) == 6


@pytest.mark.parametrize(("time_fraction", "checkpoint_bytes"), [(1, FULL_SIZE_BYTES), (0.03, 1_000_000)])
def test_every_round_is_saved_if_requested_or_cheap(time_fraction, checkpoint_bytes):
    assert list_checkpoint_rounds(time_fraction, 455, 1, checkpoint_bytes) == list(range(1, 456))
