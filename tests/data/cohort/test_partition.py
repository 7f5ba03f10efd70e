import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedseg import FedsegError
from fedseg.data.cohort.loading import load_cohort
from fedseg.data.cohort.partition import PartitionRow, read_partition
from fedseg.data.config import DataSettings
from fedseg.tasks.partitions import load_partition_spec
from tests.data.cohort.helpers import create_empty_cases, get_splits
from tests.helpers import write_partition


def load_official_cohort(real_data, tmp_path, name, **settings):
    partition = real_data / "partitions" / name
    create_empty_cases(tmp_path, [row.case_id for row in read_partition(partition).rows])
    return load_cohort(tmp_path, DataSettings(partition=partition, validation_share=0.0, **settings))


def test_fets2021_spec_has_the_papers_split():
    definition = load_partition_spec("fets2021")
    unseen = {
        name: client.cases
        for name, client in definition.clients.items()
        if client.institution in definition.unseen_institutions
    }
    assert list(unseen) == [*map(str, range(1, 11)), "12"]
    assert (sum(unseen.values()), definition.case_count) == (84, 341)


def test_official_2021_file_gives_the_papers_split(real_data, tmp_path):
    cohort = load_official_cohort(real_data, tmp_path, "fets2021_partitioning_2.csv")
    assert Counter(get_splits(cohort).values()) == {"train": 257, "unseen": 84}
    assert cohort.format_description(synthetic=False) == "FeTS 2021, 341 cases"


def test_official_2022_file_is_recognized(real_data, tmp_path):
    cohort = load_official_cohort(real_data, tmp_path, "fets2022_partitioning_2.csv")
    assert cohort.format_description(synthetic=False) == "FeTS 2022, 1251 cases"
    assert len({member.institution for member in cohort.members}) == 23


@pytest.mark.parametrize(
    "name", ["fets2021_partitioning_1.csv", "fets2022_partitioning_1.csv", "fets2022_partitioning_2.csv"]
)
def test_other_official_files_do_not_match_fets2021(real_data, tmp_path, name):
    with pytest.raises(FedsegError, match="is not the 22-client partition"):
        load_official_cohort(real_data, tmp_path, name, definition="fets2021")


@pytest.mark.parametrize(("name", "count"), [("renamed.csv", 15), ("partitioning_1.csv", 2)])
def test_subset_of_the_wrong_official_file_is_rejected(tmp_path, name, count):
    rows = [(f"FeTS21_Training_{number:03d}", 1) for number in range(count)]
    with pytest.raises(FedsegError, match=r"Use the release's partitioning_2\.csv"):
        load_cohort(
            create_empty_cases(tmp_path, dict(rows)), DataSettings(partition=write_partition(tmp_path / name, rows))
        )


def test_missing_and_unlisted_cases_are_reported_and_excluded(tmp_path, caplog):
    write_partition(tmp_path / "partitioning_2.csv", [("FeTS21_a", 13), ("FeTS21_gone", 14)])
    cohort = load_cohort(create_empty_cases(tmp_path, ["FeTS21_a", "FeTS21_extra"]), DataSettings())
    assert cohort.format_description(synthetic=False) == "FeTS 2021, 1 of 341 cases"
    assert "not on disk, and are excluded: FeTS21_gone" in caplog.text
    assert "FeTS21_extra" in caplog.text


def test_unseen_institution_includes_all_its_clients(cohort):
    members = load_cohort(cohort, DataSettings(unseen_institutions=[1], training_institutions=[15])).members
    assert {(member.client, member.split) for member in members} == {
        ("11", "train"),
        ("13", "unseen"),
        ("14", "unseen"),
    }


def test_validation_split_is_seeded_and_keeps_a_training_case_per_client(cohort):
    members = load_cohort(cohort, DataSettings(validation_share=0.99)).members
    assert sorted(member.client for member in members if member.split == "train") == ["11", "13", "14"]
    by_seed = [str(get_splits(load_cohort(cohort, DataSettings(validation_share=0.4), seed))) for seed in (0, 0, 1, 2)]
    assert by_seed[0] == by_seed[1]
    assert len(set(by_seed)) > 1


def test_folds_cover_each_case_once_and_keep_a_patient_together(tmp_path):
    ids = [f"BraTS-GLI-{patient:05d}-{visit:03d}" for patient in range(11) for visit in range(2)]
    folds = [
        get_splits(load_cohort(create_empty_cases(tmp_path, ids), DataSettings(folds=5, fold=fold)))
        for fold in range(5)
    ]
    validation_ids = [[case for case in fold if fold[case] == "validation"] for fold in folds]
    assert sorted(case for fold in validation_ids for case in fold) == ids
    assert all(set(Counter(case[:-4] for case in fold).values()) == {2} for fold in validation_ids)


def test_explicit_split_column_is_applied(tmp_path):
    (tmp_path / "partition.csv").write_text("case,hospital,TrainOrVal\na,North,train\nb,north,VAL\nc,South,train\n")
    cohort = load_cohort(create_empty_cases(tmp_path, "abc"), DataSettings(unseen_institutions=["South"]))
    assert get_splits(cohort) == {"a": "train", "b": "validation", "c": "unseen"}


def test_duplicate_case_is_reported(tmp_path):
    (problem,) = read_partition(write_partition(tmp_path / "p.csv", [("a", 1), ("b", 1), ("A", 2)])).problems
    assert "A is listed twice, on lines 2 and 4" in problem


@given(
    clients=st.lists(st.integers(1, 30), min_size=1, max_size=6),
    delimiter=st.sampled_from([",", ";", "\t", ", "]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
    preamble=st.sampled_from(["", "\ufeff", "Our partition, 2021\n"]),
    number=st.sampled_from(["{}", "{:02d}", "{}.0", '"{}"']),
    header=st.sampled_from([("Subject_ID", "Partition_ID"), ("subject id", "PARTITION ID")]),
    order=st.sampled_from([1, -1]),
)
def test_partition_parsing_is_independent_of_csv_dialect(clients, delimiter, newline, preamble, number, header, order):
    rows = [header, *((f"case{index}", number.format(client)) for index, client in enumerate(clients))]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "p.csv")
        path.write_bytes((preamble + newline.join(delimiter.join(row[::order]) for row in rows)).encode())
        partition = read_partition(path)
    assert partition.rows == [PartitionRow(f"case{index}", str(client)) for index, client in enumerate(clients)]
    assert partition.problems == []


def test_manifest_with_clients_is_also_the_partition(tmp_path):
    (tmp_path / "cases.csv").write_text("case,t1,t1ce,t2,flair,client\n1,a,b,c,d,2\n2,e,f,g,h,1\n")
    members = load_cohort(tmp_path / "cases.csv", DataSettings()).members
    assert [(member.case.id, member.client, member.split) for member in members] == [
        ("2", "1", "train"),
        ("1", "2", "train"),
    ]
