from collections import Counter, defaultdict

import numpy as np
import pytest

import fedseg
from fedseg.data.cohort.loading import load_cohort
from fedseg.data.config import DataSettings
from fedseg.reporting.results import load_methods
from tests.data.cohort.helpers import create_empty_cases, get_splits, load_listed_cohort
from tests.helpers import TINY, write_nifti


def load_clients(root, seed=0, **settings):
    return {member.case.id: member.client for member in load_cohort(root, DataSettings(**settings), seed).members}


def test_even_partition_is_seeded_grouped_by_patient_and_marked_as_simulated(tmp_path):
    create_empty_cases(tmp_path, [f"sub-{patient}_ses-{visit}" for patient in range(14) for visit in (1, 2)])
    clients_by_case = load_clients(tmp_path, clients=4)
    assert sorted(Counter(clients_by_case.values()).values()) == [6, 6, 8, 8]
    assert all(
        clients_by_case[f"sub-{patient}_ses-1"] == clients_by_case[f"sub-{patient}_ses-2"] for patient in range(14)
    )
    assert (
        clients_by_case
        == load_clients(tmp_path, seed=1, split_seed=0, clients=4)
        != load_clients(tmp_path, seed=1, clients=4)
    )
    description = load_cohort(tmp_path, DataSettings(clients=4)).format_description(synthetic=False)
    assert description == "28 cases, partitioned evenly into 4 simulated clients"
    with pytest.raises(fedseg.FedsegError, match="only 14 patient"):
        load_clients(tmp_path, clients=15)


def test_dirichlet_sizes_follow_alpha_and_leave_no_client_empty(tmp_path):
    create_empty_cases(tmp_path, range(80))
    skewed, even = (
        sorted(Counter(load_clients(tmp_path, clients=8, deal="dirichlet", dirichlet_alpha=alpha).values()).values())
        for alpha in (0.01, 10_000.0)
    )
    assert (len(skewed), sum(skewed), skewed[0]) == (8, 80, 1)
    assert skewed[-1] > 40
    assert set(even) <= {9, 10, 11}


def test_lesion_size_partition_uses_physical_volume(tmp_path):
    for case, voxels, spacing in [("a", 8, 1), ("b", 2, 3), ("c", 20, 1), ("d", 1, 4)]:
        label = np.zeros(27, np.uint8)
        label[:voxels] = 4
        write_nifti(tmp_path / f"{case}_seg.nii", label.reshape(3, 3, 3), np.diag([spacing] * 3 + [1]))
    clients_by_case = load_clients(create_empty_cases(tmp_path, "abcd"), clients=2, deal="lesion_size")
    assert clients_by_case == {"a": "sim-1", "c": "sim-1", "b": "sim-2", "d": "sim-2"}


def test_simulated_client_can_be_held_out(tmp_path):
    cohort = load_cohort(create_empty_cases(tmp_path, "abcd"), DataSettings(clients=2, unseen_institutions=["sim-2"]))
    assert [(member.client, member.split) for member in cohort.members][1:3] == [
        ("sim-1", "train"),
        ("sim-2", "unseen"),
    ]


def test_unseen_cases_are_not_repartitioned(tmp_path):
    rows = "FeTS21_a,1, FeTS21_b,13, FeTS21_c,13, FeTS21_d,13,test"
    cohort = load_listed_cohort(tmp_path, "case,client,split", rows, clients=2)
    by_split = defaultdict(set)
    for member in cohort.members:
        by_split[member.split].add(member.client)
    assert by_split == {"unseen": {"1", "13"}, "train": {"sim-1", "sim-2"}}


def test_partition_with_only_splits_allows_simulated_clients(tmp_path):
    cohort = load_listed_cohort(tmp_path, "case,split", "a,train b,train c,test", clients=2)
    assert get_splits(cohort) == {"a": "train", "b": "train", "c": "unseen"}
    assert cohort.format_description(synthetic=False).endswith("1 unseen case(s) from institutions that train")


def test_federated_run_without_clients_suggests_data_clients(tmp_path):
    with pytest.raises(fedseg.FedsegError, match=r"--set data\.clients=8"):
        fedseg.run(TINY, create_empty_cases(tmp_path / "data", "ab"), tmp_path / "run")


def test_runs_record_simulated_clients_and_group_seeds_as_one_method(train):
    changes = ("data.clients=2", "training.rounds=1", "name=simulated")
    runs = [train(str(seed), f"seed={seed}", *changes) for seed in (0, 1)]
    assert runs[0].read_record().cohort.endswith("partitioned evenly into 2 simulated clients")
    assert len(load_methods([run.path for run in runs])) == 1
