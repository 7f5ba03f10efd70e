"""Neither a test case nor another visit of its patient is used for training."""

import json
import re
from collections import Counter, defaultdict

import pytest

import fedseg
from fedseg import FedsegError
from fedseg.data.cohort.loading import load_cohort
from fedseg.data.cohort.patients import PATIENT_RULES, parse_patient_id
from fedseg.data.config import DataSettings
from fedseg.data.manifest import DataManifest, ManifestCase
from fedseg.deployment.protocol import SerializedMessage
from fedseg.support.tables import read_table, write_table
from fedseg.tasks.brats.task import FETS
from tests.data.cohort.helpers import create_empty_cases, get_splits, load_listed_cohort
from tests.deployment.fake_connection import FakeConnection, run_until_interrupted
from tests.planning.ct_scans import write_ct_case

FETS_ROWS = ["FeTS21_a,1", "FeTS21_b,13", "FeTS21_c,14"]


def test_summary_rows_do_not_disable_the_official_partition(tmp_path):
    (create_empty_cases(tmp_path, ["FeTS21_a", "FeTS21_b", "FeTS21_c"]) / "partitioning_2.csv").write_text(
        "\n".join(["Subject_ID,Partition_ID", *FETS_ROWS, "Total,3", "n =,34"])
    )
    cohort = load_cohort(tmp_path, DataSettings())
    assert get_splits(cohort) == {"FeTS21_a": "unseen", "FeTS21_b": "train", "FeTS21_c": "train"}
    assert cohort.format_description(synthetic=False) == "FeTS 2021, 3 of 341 cases"


@pytest.mark.parametrize(("client", "split"), [("13", "train"), ("23", "train"), ("Custom", "train"), ("1", "unseen")])
def test_added_case_does_not_disable_the_official_partition(tmp_path, client, split):
    cohort = load_listed_cohort(tmp_path, "case,client", [*FETS_ROWS, f"added,{client}"])
    assert (get_splits(cohort)["FeTS21_a"], get_splits(cohort)["added"]) == ("unseen", split)
    assert cohort.format_description(synthetic=False) == "FeTS 2021, 4 of 342 cases, 1 of them added to the release"


def test_mostly_custom_partition_with_a_release_case_is_rejected(tmp_path):
    with pytest.raises(FedsegError, match=r"most cases .* set data\.definition=none"):
        load_listed_cohort(tmp_path, "case,client", "FeTS21_a,1 a,1 b,2 c,3")


@pytest.mark.parametrize("template", ["BraTS2021_{:05d}", "BraTS20_Training_{:03d}", "Brats18_TCIA02_{}_1"])
def test_custom_clients_with_brats_ids_are_not_fets_clients(tmp_path, template):
    cohort = load_listed_cohort(
        tmp_path, "case,client", [f"{template.format(case)},{case % 15 + 1}" for case in range(30)]
    )
    assert set(get_splits(cohort).values()) == {"train"}
    assert all(member.institution == member.client for member in cohort.members)
    assert cohort.format_description(synthetic=False) == "30 cases"


def test_ambiguous_clients_with_brats_ids_require_a_definition(tmp_path):
    rows = "BraTS2021_00001,1 BraTS2021_00002,13"
    with pytest.raises(FedsegError, match="could be your own or those of FeTS 2021"):
        load_listed_cohort(tmp_path, "case,client", rows)
    assert list(get_splits(load_listed_cohort(tmp_path, "case,client", rows, definition="fets2021")).values()) == [
        "unseen",
        "train",
    ]
    assert list(get_splits(load_listed_cohort(tmp_path, "case,client", rows, definition="none")).values()) == [
        "train",
        "train",
    ]


@pytest.mark.parametrize("release", ["BraTS2018", "BraTS2019", "BraTS2020", "BraTS2021"])
def test_fets_clients_are_recognized_under_brats_ids(real_data, tmp_path, release):
    crosswalk = read_table(real_data / "partitions" / "fets2021_crosswalk.csv")
    rows = [f"{row[release]},{row['client']}" for row in crosswalk if "_" in row[release]]
    cohort = load_listed_cohort(tmp_path, "case,client", rows)
    assert len(cohort.members) == len(rows)
    assert all((member.split == "unseen") == (int(member.client) in {*range(1, 11), 12}) for member in cohort.members)


@pytest.mark.parametrize("column_name", ["split", "Set", "TrainOrVal", "subset", "partition", "Group", "usage", ""])
@pytest.mark.parametrize("test", ["test", "Testing", "hold-out", "unseen"])
def test_split_column_is_detected_under_any_name(tmp_path, column_name, test):
    cohort = load_listed_cohort(tmp_path, f"case,site,{column_name}", f"a,N,Train b,N,val c,N,{test}")
    assert get_splits(cohort) == {"a": "train", "b": "validation", "c": "unseen"}
    assert cohort.format_description(synthetic=False) == "3 cases, 1 unseen case(s) from institutions that train"


def test_test_cases_are_never_sampled_for_validation(tmp_path):
    rows = "a,1, b,1, c,1,test"
    for settings in ({"validation_share": 0.5}, {"folds": 2}, {"folds": 2, "fold": 1}):
        splits = get_splits(load_listed_cohort(tmp_path, "case,client,split", rows, **settings))
        assert (sorted([splits["a"], splits["b"]]), splits["c"]) == (["train", "validation"], "unseen")


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("case,client,is_test", "a,1,0 b,1,1"),
        ("case,client,holdout", "a,1, b,1,x"),
        ("case,client,fold", "a,1,0 b,1,test"),
        ("case,client,split,second", "a,1,train,train b,1,train,test"),
        ("case,client,fold0,fold1", "a,1,train,test b,1,test,train"),
    ],
)
def test_unsupported_split_columns_are_rejected(tmp_path, header, rows):
    with pytest.raises(FedsegError, match="'split'"):
        load_listed_cohort(tmp_path, header, rows)


def test_invalid_split_value_and_ignored_column_are_reported(tmp_path, caplog):
    (problem,) = load_listed_cohort(tmp_path, "case,client,Set,Grade", "a,1,train,HGG b,1,tset,LGG").problems
    assert "line 3: Set is 'tset'" in problem
    assert "the column(s) 'Grade' are ignored" in caplog.text


def test_clients_named_after_splits_have_those_splits(tmp_path):
    cohort = load_listed_cohort(tmp_path, "case,client", "a,train b,val c,test")
    assert get_splits(cohort) == {"a": "train", "b": "validation", "c": "unseen"}


def test_institution_column_holds_out_all_its_clients(tmp_path):
    cohort = load_listed_cohort(
        tmp_path, "case,client,institution", "a,1,N b,2,N c,2, d,3,S", unseen_institutions=["N"]
    )
    assert get_splits(cohort) == {"a": "unseen", "b": "unseen", "c": "unseen", "d": "train"}


def test_official_institutions_may_be_renamed_but_not_divided(tmp_path):
    header = "case,client,institution"
    assert get_splits(load_listed_cohort(tmp_path, header, "FeTS21_a,1,NIH FeTS21_b,13,Penn"))["FeTS21_a"] == "unseen"
    marked = load_listed_cohort(tmp_path, f"{header},TrainOrVal", "FeTS21_a,1,NIH,train FeTS21_b,13,Penn,train")
    assert get_splits(marked)["FeTS21_a"] == "unseen"
    with pytest.raises(FedsegError, match="institutions 13 and 14 are one institution"):
        load_listed_cohort(tmp_path, header, "FeTS21_a,13,13 FeTS21_b,14,14")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"validation_share": 0.5},
        {"unseen_institutions": []},
        {"unseen_institutions": [1], "training_institutions": [2, 15]},
        {"folds": 8, "fold": 0},
        {"definition": "none", "unseen_institutions": [14]},
        {"clients": 3},
    ],
)
def test_split_csv_of_a_run_reproduces_its_split(cohort, tmp_path, settings):
    def list_rows(cohort):
        return [vars(member) | {"case": member.case.id} for member in cohort.members]

    columns = ("case", "client", "institution", "split")
    write_table(tmp_path / "split.csv", columns, list_rows(load_cohort(cohort, DataSettings(**settings), seed=1)))
    reloaded = load_cohort(cohort, DataSettings(partition=tmp_path / "split.csv", validation_share=0.3), seed=2)
    write_table(tmp_path / "reloaded.csv", columns, list_rows(reloaded))
    assert read_table(tmp_path / "reloaded.csv") == read_table(tmp_path / "split.csv")


def test_format_1_split_is_reproduced(cohort, request):
    stored = request.config.rootpath / "tests" / "stored" / "format-1" / "split.csv"
    expected = {row["case"]: row["split"] for row in read_table(stored)}
    assert get_splits(load_cohort(cohort, DataSettings(validation_share=0.25))) == expected


def test_manifest_splits_apply_with_or_without_a_partition(tmp_path, caplog):
    rows = [
        f"{case},1.nii,2.nii,3.nii,4.nii,{rest}" for case, rest in zip("abc", ["train,", ",P", "test,P"], strict=True)
    ]
    (tmp_path / "cases.csv").write_text("\n".join(["case,t1,t1ce,t2,flair,split,patient", *rows]))
    (tmp_path / "sites.csv").write_text("case,client\na,1\nb,1\nc,2")
    for partition in (None, tmp_path / "sites.csv"):
        cohort = load_cohort(tmp_path / "cases.csv", DataSettings(partition=partition))
        assert get_splits(cohort) == {"a": "train", "c": "unseen"}
    assert "ignored" not in caplog.text


@pytest.mark.parametrize("directory", ["test", "Testing", "FeTS2022_TestingData", "held_out"])
def test_cases_in_a_test_directory_do_not_train(tmp_path, directory):
    for name, case in {"train": "a", "val": "b", directory: "c"}.items():
        create_empty_cases(tmp_path / name, case)
    assert get_splits(load_cohort(tmp_path, DataSettings())) == {"a": "train", "b": "validation", "c": "unseen"}
    assert get_splits(load_cohort(tmp_path / directory, DataSettings())) == {"c": "train"}


def test_labeled_cases_in_images_ts_do_not_train(tmp_path):
    (tmp_path / "dataset.json").write_text('{"modality": {"0": "MRI"}, "labels": {"0": "background", "1": "organ"}}')
    for name in ("imagesTr/a", "labelsTr/a", "imagesTs/b", "labelsTs/b", "imagesTs/c"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.nii.gz").touch()
    assert get_splits(load_cohort(tmp_path, DataSettings())) == {"a": "train", "b": "unseen"}


@pytest.mark.parametrize(
    "visits",
    [
        "UPENN-GBM-00001_11 UPENN-GBM-00001_21",
        "BraTS-GLI-00005-000 BraTS-GLI-00005-101",
        "BraTS-MEN-RT-0001-1 BraTS-MEN-RT-0001-2",
        "UCSF-PDGM-0429 UCSF-PDGM-0429_FU003d",
        "100001_time1 100001_time2",
        "100101A 100101B",
        "sub-01_ses-pre sub-01_ses-02_run-1 sub-01",
        "Patient-001_week-000-1 Patient-001_week-044",
        "PatientID_0003_Timepoint_1 PatientID_0003_Timepoint_2",
        "fdg_0011f3deaf_03-23-2003-NA-PET-CT-10445 fdg_0011f3deaf_11-02-2004-NA-CT-initial-7 fdg_0011f3deaf",
        "psma_0198cdca_2020-05-09 psma_0198cdca_20210607T101500 psma_0198cdca_20220101_axial_2",
        "site1_p07_20190330_CT site1_p07_visit2_CT site1_p07_baseline_T2",
        "fdg_abcdefabcd_03-23-2003-NA-PET fdg_abcdefabcd_3-2-2004-NA-PET",
        "patientA_01Jan2020_CT patientA_2021Feb03_CT patientA_20220101CT patientA_20220101_2",
        "20190330_pat007 2020-01-05_pat007_axial",
        "p7_baseline p7_follow-up p7_postop p7_visit2 p7_2019.03.30 p7",
    ],
)
def test_visit_ids_parse_to_one_patient(visits):
    assert len({parse_patient_id(visit) for visit in visits.split()}) == 1


@pytest.mark.parametrize(
    "case",
    ["FeTS21_Training_001", "BraTS2021_00011", "hippocampus_021", "site1_002", "scan_1", "case_20200101", "sub-011"],
)
def test_id_without_a_visit_is_the_patient_id(case):
    assert parse_patient_id(case) == case


@pytest.mark.parametrize(
    "template",
    [
        "site1_20190330_{}",
        "batch2_2019-03-30_{}",
        "trial3_20190330_p{}",
        "CT_20190330_{}",
        "H1_20190330_00{}",
        "COVID19_20200301_A{}",
        "T2_20190330_smith{}",
        "1.2.840.113619.2.55.20100101.{}",
    ],
)
def test_patients_with_the_same_date_stay_distinct(template):
    assert parse_patient_id(template.format("07")) != parse_patient_id(template.format("08"))


def test_remote_site_keeps_the_patient_rules_of_a_format_2_run(tmp_path, monkeypatch):
    for case_id in ("p1_20190330_a", "p1_20200330_b", "p2_20190330_a", "p2_20200330_b"):
        write_ct_case(tmp_path / "data", case_id)
    (tmp_path / "data/task.toml").write_text('channels = ["CT"]\n[labels]\norgan = 1\n')
    link = FakeConnection(tmp_path / "federation", tmp_path / "data", ["a"], [])
    with monkeypatch.context() as patch:
        patch.setitem(PATIENT_RULES, "inner_visit", ())
        run_until_interrupted(link, "data.spacing=4", "data.validation_share=0.25", at=("prepare", None))
    request = json.loads(link.sent_messages[-1].text)
    (
        link.directory.get_kit_directory("a") / "runs" / request["run"] / "data-checksum.txt"
    ).unlink()  # which 0.2.0 did not write

    def count_cases(run_id):
        return json.loads(
            link.create_site("a").handle_request(SerializedMessage(json.dumps(request | {"run": run_id}))).text
        )["case_counts"]

    assert count_cases(request["run"]) == {"train": 3, "validation": 1}
    assert count_cases("0" * 16) == {"train": 2, "validation": 2}


def test_studies_in_tcia_directories_are_grouped_by_patient(tmp_path):
    studies = ["PETCT_0a1/03-23-2003-NA-PET-1", "PETCT_0a1/11-02-2004-NA-PET-2", "PETCT_0b2/03-23-2003-NA-PET-3"]
    for study in studies:
        (tmp_path / study).mkdir(parents=True)
        (tmp_path / study / "t1.nii").touch()
    patients = {member.case.id[-1]: member.case.patient for member in load_cohort(tmp_path, DataSettings()).members}
    assert patients["1"] == patients["2"] != patients["3"]


FOLD_CASES = [f"foot{index}" for index in range(6)]
FOLDS = [
    {"val": FOLD_CASES[index : index + 2], "train": FOLD_CASES[:index] + FOLD_CASES[index + 2 :]} for index in (0, 2, 4)
]


def write_folds(root, folds):
    (create_empty_cases(root, FOLD_CASES) / "splits_final.json").write_text(json.dumps(folds))
    return root


def get_validation_ids(cohort):
    return [case for case, split in get_splits(cohort).items() if split == "validation"]


@pytest.mark.parametrize("fold", range(3))
def test_folds_come_from_splits_final(fold, tmp_path):
    cohort = load_cohort(write_folds(tmp_path, FOLDS), DataSettings(folds=3, fold=fold))
    assert get_validation_ids(cohort) == FOLDS[fold]["val"]


def test_splits_final_never_trains_on_test_cases_or_unlisted_cases(tmp_path):
    write_folds(tmp_path, [{"train": ["foot0", "foot1", "absent"], "val": ["foot2"]}] * 2)
    rows = [f"{case},1,{'test' if case == 'foot1' else ''}" for case in FOLD_CASES]
    cohort = load_listed_cohort(tmp_path, "case,client,split", rows, folds=2)
    assert get_splits(cohort) == {"foot0": "train", "foot1": "unseen", "foot2": "validation"}


def test_splits_final_with_another_fold_count_is_reported(tmp_path, caplog):
    assert len(get_validation_ids(load_cohort(write_folds(tmp_path, FOLDS), DataSettings(folds=2)))) == 3
    assert "has 3 fold(s), but data.folds is 2" in caplog.text


@pytest.mark.parametrize(
    ("fold", "message"),
    [
        ({"train": ["foot2"], "val": ["foot2"]}, "foot2 in both"),
        ({"train": ["foot0"], "val": ["foot1"]}, "splits_final.json, .* visits of one patient"),
        ({"train": ["a"], "val": ["b"]}, "none of the cases"),
        ({"train": ["foot0"]}, "0.val: Field required"),
    ],
)
def test_invalid_splits_final_is_rejected(fold, message, tmp_path):
    with pytest.raises(FedsegError, match=message):
        load_listed_cohort(
            write_folds(tmp_path, [fold] * 2), "case,client,patient", "foot0,1,a foot1,1,a foot2,1,b", folds=2
        )


def test_resumed_run_keeps_the_patients_and_fold_of_its_manifest(tmp_path):
    settings = DataSettings(folds=3)
    dated_ids = ["p1_20190330_CT", "p1_20200330_CT"]
    rows = [f"{case},1,person{index}" for index, case in enumerate(FOLD_CASES + dated_ids)]
    before = load_listed_cohort(tmp_path, "case,client,patient", rows, folds=3)
    cases = [
        ManifestCase(**vars(member) | {"case": member.case.id}, patient=member.case.patient, entry="", signature="")
        for member in before.members
    ]
    (write_folds(tmp_path, FOLDS) / "partition.csv").write_text(
        "\n".join(["case,client", *(f"{case.case},1" for case in cases)])
    )
    manifest = DataManifest(task=before.task, labels=FETS, cache=tmp_path, cases=cases)
    assert (
        get_splits(load_cohort(tmp_path, settings, stored_manifest=manifest))
        == get_splits(before)
        != get_splits(load_cohort(tmp_path, settings))
    )


@pytest.mark.parametrize("settings", [{"validation_share": 0.4}, {"folds": 3}, {"clients": 3, "validation_share": 0.4}])
@pytest.mark.parametrize(
    "template", ["UPENN-GBM-{0:05d}_{1}1,{2},", "BraTS-GLI-{0:05d}-00{1},{2},NA", "c{0}{1},{2},p{0}"]
)
def test_visits_of_a_patient_get_one_split_across_clients(tmp_path, template, settings):
    rows = [template.format(patient, visit, (patient + visit) % 4) for patient in range(9) for visit in (1, 2)]
    for seed in range(4):
        cohort = load_listed_cohort(tmp_path, "case,client,patient", rows, seed, **settings)
        splits_by_patient = defaultdict(set)
        for index, row in enumerate(rows):
            splits_by_patient[index // 2].add(get_splits(cohort)[row.split(",")[0]])
        assert {frozenset(splits) for splits in splits_by_patient.values()} == {
            frozenset({"train"}),
            frozenset({"validation"}),
        }
        if "folds" not in settings:
            training = {member.client for member in cohort.members if member.split == "train"}
            assert training == {member.client for member in cohort.members}


def test_other_visits_of_an_unseen_patient_are_excluded_and_reported(tmp_path, caplog):
    rows = "sub-1_ses-1,N sub-1_ses-2,S sub-2_ses-1,N"
    cohort = load_listed_cohort(tmp_path, "case,client", rows, unseen_institutions=["S"])
    assert get_splits(cohort) == {"sub-2_ses-1": "train", "sub-1_ses-2": "unseen"}
    assert cohort.format_description(synthetic=False) == "2 of 3 cases"
    assert "sub-1_ses-1 (same patient as sub-1_ses-2)" in caplog.text
    assert len(load_cohort(tmp_path, DataSettings(unseen_institutions=["S"]), for_training=False).members) == 3


def test_conflicting_splits_of_one_patient_are_rejected(tmp_path):
    with pytest.raises(FedsegError, match="visits of one patient"):
        load_listed_cohort(tmp_path, "case,client,split", "a_visit1,1,train a_visit2,2,val")
    cohort = load_listed_cohort(tmp_path, "case,client,split,patient", "a_visit1,1,train,p a_visit2,2,val,q")
    assert Counter(get_splits(cohort).values()) == {"train": 1, "validation": 1}


@pytest.mark.parametrize(
    ("first", "second"), [("North", "North."), ("St-Mary", "St_Mary"), ("Zürich", "Zurich"), ("s1", "s01")]
)
def test_almost_identical_client_names_are_reported(tmp_path, first, second):
    (problem,) = load_listed_cohort(tmp_path, "case,client", f"a,{first} b,{second} c,site1-1 d,site11").problems
    assert f"line 3: the client '{second}' is almost identical to '{first}'" in problem


def test_probable_typo_in_a_client_name_is_reported(tmp_path, caplog):
    load_listed_cohort(tmp_path, "case,client", "a,North b,North c,Nroth d,South")
    assert re.findall("only one row has the client (.*)", caplog.text) == ["'Nroth'. Did you mean 'North'?"]


@pytest.mark.parametrize("client", ["#N/A", "NA", "nan", ""])
def test_missing_value_is_not_a_client(tmp_path, client):
    (problem,) = load_listed_cohort(tmp_path, "case,client", f"a,North b,{client}").problems
    assert "line 3: a row needs a case and a client" in problem


def test_institution_setting_ignores_letter_case_and_accent_encoding(tmp_path):
    cohort = load_listed_cohort(tmp_path, "case,client", "a,Z\u00fcrich b,Bern", unseen_institutions="zu\u0308rich")
    assert get_splits(cohort) == {"a": "unseen", "b": "train"}


def test_check_shows_the_test_cases_of_a_training_client(cohort, tmp_path):
    (tmp_path / "marks.csv").write_text("case,client,split\nFeTS21_Test_130,13,test\nFeTS21_Test_131,13,train")
    (row,) = fedseg.check(cohort, tmp_path / "marks.csv").clients.rows
    assert row[2].text == "training, 1 unseen"


def load_directory_cohort(root, directories, unlabeled=()):
    for directory in directories:
        (root / directory).mkdir(parents=True)
        for role in ("t1",) if directory in unlabeled else ("t1", "seg"):
            (root / directory / f"{role}.nii").touch()
    return load_cohort(root, DataSettings(labels="fets", validation_share=0.0))


@pytest.mark.parametrize("visits", [("1", "2"), ("scan1", "scan2"), ("20190301", "20190607"), ("vorher", "nachher")])
def test_subdirectories_of_a_patient_directory_are_visits(tmp_path, visits):
    cohort = load_directory_cohort(tmp_path, [f"P1/{visits[0]}", f"P1/{visits[1]}", f"Patient-02/{visits[0]}"])
    assert sorted(Counter(member.case.patient for member in cohort.members).values()) == [1, 2]


@pytest.mark.parametrize(
    "directories", [["P1/case1", "P1/case2", "P2/case3"], ["p1/1", "p1/2"], ["site1/1", "site1/2", "b"]]
)
def test_other_directories_do_not_group_patients(tmp_path, directories):
    assert len({member.case.patient for member in load_directory_cohort(tmp_path, directories).members}) == len(
        directories
    )


@pytest.mark.parametrize("held_out", ["test", "MICCAI_BraTS2020_ValidationData"])
def test_held_out_directory_without_labels_is_excluded(tmp_path, held_out):
    directories = ["train/a", "train/b", f"{held_out}/c", f"{held_out}/d"]
    assert list(get_splits(load_directory_cohort(tmp_path / "none", directories, unlabeled=directories[2:]))) == [
        "a",
        "b",
    ]
    assert list(get_splits(load_directory_cohort(tmp_path / "one", directories, unlabeled=directories[3:]))) == [
        "a",
        "b",
        "c",
        "d",
    ]


def test_column_with_some_training_values_is_rejected(tmp_path):
    with pytest.raises(FedsegError, match="'phase' seems to mark held-out cases"):
        load_listed_cohort(tmp_path, "case,client,phase", "a,North,train b,North,eval")


def test_exclude_accepts_comma_separated_ids(tmp_path):
    assert list(get_splits(load_listed_cohort(tmp_path, "case,client", "a,North b,North c,North", exclude="a, b"))) == [
        "c"
    ]


@pytest.mark.parametrize("visit", ["MR1", "exam2", "post1", "3months", "04-02-1992"])
def test_visit_suffix_is_removed_from_the_patient_id(visit):
    assert parse_patient_id(f"site1_07_{visit}") == "site1_07"


def test_numbered_scans_of_a_site_are_distinct_patients():
    assert parse_patient_id("site1_scan02") == "site1_scan02"


@pytest.mark.parametrize(("sibling", "split"), [("train_2020", "unseen"), ("other", "train")])
def test_first_word_marks_a_test_directory_only_next_to_a_training_directory(tmp_path, sibling, split):
    assert get_splits(load_directory_cohort(tmp_path, [f"{sibling}/a", "test_external/b"])) == {
        "a": "train",
        "b": split,
    }
