"""dataset.json and task.toml: the task that item defines, and the files that it applies to."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest

from fedseg.data.cohort.loading import load_cohort
from fedseg.data.config import DataSettings
from fedseg.data.descriptors import read_dataset_json, read_task_toml
from fedseg.data.discovery import discover_cases
from fedseg.errors import FedsegError
from fedseg.tasks.brats.task import GLIOMA
from fedseg.tasks.spec import build_model_spec
from tests.data.discovery.helpers import create_files
from tests.helpers import write_nifti

BRATS_CHANNELS = {"0": "T1", "1": "T1ce", "2": "T2", "3": "FLAIR"}


def write_dataset_json(directory, labels, channels=BRATS_CHANNELS, **fields):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "dataset.json").write_text(json.dumps({"channel_names": channels, "labels": labels, **fields}))
    return read_dataset_json(directory / "dataset.json")


def summarize_files(cases, root):
    return {
        case.id: [
            *(f"{name}={path.relative_to(root)}:{channel}" for name, (path, channel) in case.images.items()),
            case.label and str(case.label.relative_to(root)),
        ]
        for case in cases
    }


@pytest.mark.parametrize(
    "names",
    [
        ("ED", "NCR/NET", "ET"),
        ("edema", "non-enhancing core", "enhancing core"),
        ("peritumoral_oedema", "necrotic and non-enhancing tumor core", "GD-enhancing tumor"),
        ("surrounding non-enhancing FLAIR hyperintensity", "NETC", "Enhancing tissue"),
    ],
)
def test_brats_labels_are_recognized_by_their_aliases(names, tmp_path):
    descriptor = write_dataset_json(tmp_path, {"background": 0} | dict(zip(names, (1, 2, 3), strict=True)))
    assert (descriptor.task, descriptor.scheme.name) == (GLIOMA, "decathlon")


def test_ignore_label_and_second_core_label_keep_the_brats_task(tmp_path):
    descriptor = write_dataset_json(
        tmp_path, {"necrosis": 1, "edema": 2, "non-enhancing": 3, "enhancing": 4, "ignore": 5}
    )
    assert descriptor.task == GLIOMA.model_copy(update={"has_ignored": True})
    assert descriptor.scheme.map_values_to_labels(GLIOMA) == {1: "core", 2: "oedema", 3: "core", 4: "enhancing"}
    assert write_dataset_json(tmp_path, {"ET": 1, "NET": 2, "CC": 3, "ED": 4}).scheme.name == "brats-peds2024"


def test_custom_regions_are_kept(tmp_path):
    labels = {"whole tumor": [1, 2, 3, 4], "tumor core": [1, 3], "enhancing": 3, "cavity": 4}
    assert set(write_dataset_json(tmp_path, labels).task.region_names) == set(labels)


@pytest.mark.parametrize("order", [[1, 3], [2, 3]])
def test_regions_class_order_selects_the_encoded_value(order, tmp_path):
    descriptor = write_dataset_json(tmp_path, {"organ": [1, 2, 3], "mass": 3}, {"0": "CT"}, regions_class_order=order)
    task = descriptor.task
    label_map = task.probabilities_to_labels(np.array([[0, 1, 1], [0, 0, 1]], float).reshape(2, 1, 1, 3))
    assert descriptor.scheme.encode(label_map, task).ravel().tolist() == [0, *order]


def test_label_names_do_not_depend_on_the_numbering(tmp_path):
    first = write_dataset_json(tmp_path, {"kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2}, {"0": "CT"})
    second = write_dataset_json(tmp_path, {"kidney": [1, 2, 3], "masses": [1, 2], "tumor": 1}, {"0": "CT"})
    assert first.scheme.values == {"kidney": 1, "tumor": 2, "masses": 3}
    assert second.scheme.values == {"kidney": 3, "tumor": 1, "masses": 2}


def test_repeated_normalization_name_gives_unique_channel_names(tmp_path):
    channels = write_dataset_json(tmp_path, {"tumour": 1}, {"0": "CT", "1": "CT"}).task.channels
    assert [(item.name, item.normalisation) for item in channels] == [("CT_0", "ct"), ("CT_1", "ct")]


@pytest.mark.parametrize(
    "labels",
    [
        *(f'{{"a": {value}}}' for value in ("Infinity", "NaN", "1e400", "1.5", "-1", "null", '"one"', "[]", "[[1]]")),
        '{"a": 1, "b": 1}',
        '{"a": 1, "a": 2}',
        '{"a": 1, "A": 2}',
        '{"a": [0, 1]}',
        '{"background": 1, "a": 2}',
        '{"a": 1, "ignore": 1}',
        '{"": 1}',
        '{"a": 1}, "regions_class_order": [7]',
        '{"a": 1}, "training": [{"label": 3}]',
        '["background", 7, null]',
        "[" * 100_000,
    ],
    ids=lambda labels: labels[:40],
)
def test_invalid_dataset_json_is_rejected(labels, tmp_path):
    create_files(tmp_path, "imagesTr/a_0000", "labelsTr/a")
    (tmp_path / "dataset.json").write_text(f'{{"channel_names": {{"0": "CT"}}, "labels": {labels}}}')
    with pytest.raises(FedsegError, match=r"dataset\.json is not"):
        discover_cases(tmp_path)


def test_dataset_json_without_labels_is_ignored(tmp_path):
    (create_files(tmp_path, "p1_t1", "p1_seg") / "dataset.json").write_text('{"training": []}')
    assert discover_cases(tmp_path).descriptors == {}


def test_unlabeled_test_images_are_discovered_but_not_in_the_cohort(tmp_path, caplog):
    create_files(tmp_path, "imagesTr/amos_0000", "labelsTr/amos_0000", "imagesTr/amos_0001", "labelsTr/amos_0001")
    write_dataset_json(create_files(tmp_path, "imagesTs/amos_0002"), {"liver": 1}, {"0": "CT"})
    assert [case.id for case in discover_cases(tmp_path).cases] == ["amos_0000", "amos_0001", "amos_0002"]
    assert [member.case.id for member in load_cohort(tmp_path, DataSettings()).members] == ["amos_0000", "amos_0001"]
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize("denied", ["dataset.json", "img2.nii.gz", "gt2.nii.gz"])
def test_permission_error_is_not_treated_as_a_missing_file(denied, tmp_path, monkeypatch):
    training = [{"image": f"../store/img{case}.nii.gz", "label": f"../store/gt{case}.nii.gz"} for case in (1, 2)]
    create_files(tmp_path / "store", "img1", "gt1", "img2", "gt2")
    write_dataset_json(tmp_path / "set", {"liver": 1}, {"0": "CT"}, training=training)
    assert len(discover_cases(tmp_path / "set").cases) == 2
    stat = os.stat

    def raise_permission_error(path, **options):  # file permissions do not apply to the root user
        if Path(path).name == denied:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", raise_permission_error)
    with pytest.raises(PermissionError, match=denied):
        discover_cases(tmp_path / "set")


def test_listed_label_that_is_a_directory_is_kept_for_the_reader(tmp_path):
    (create_files(tmp_path, "img1") / "gt1.nii.gz").mkdir()
    write_dataset_json(tmp_path, {"liver": 1}, {"0": "CT"}, training=[{"image": "img1.nii.gz", "label": "gt1.nii.gz"}])
    assert [case.label for case in discover_cases(tmp_path).cases] == [tmp_path / "gt1.nii.gz"]


def test_file_lists_pair_images_and_labels_in_any_directories(tmp_path):
    training = [
        {"image": "./img/img01.nii.gz", "label": "./gt/label01.nii.gz"},
        {"image": ["p2/p2_a.nii.gz", "p2/p2_b.nii.gz"], "label": "p2/truth.nii.gz"},
    ]
    create_files(tmp_path, "img/img01", "gt/label01", "p2/p2_a", "p2/p2_b", "p2/truth", "later/img09", "img/stray")
    write_dataset_json(tmp_path, {"lesion": 1}, {"0": "CT", "1": "PET"}, training=training, test=["later/img09.nii.gz"])
    discovery = discover_cases(tmp_path)
    assert summarize_files(discovery.cases, tmp_path) == {
        "img01": ["CT=img/img01.nii.gz:0", "PET=img/img01.nii.gz:1", "gt/label01.nii.gz"],
        "img09": ["CT=later/img09.nii.gz:0", "PET=later/img09.nii.gz:1", None],
        "p2": ["CT=p2/p2_a.nii.gz:None", "PET=p2/p2_b.nii.gz:None", "p2/truth.nii.gz"],
    }
    assert discovery.held_out == {"img09": "unseen"}
    assert [case.id for case in discover_cases(tmp_path / "gt", labels_only=True).cases] == ["img01"]


def test_labeled_held_out_cases_do_not_train(tmp_path):
    lists = {
        part: [{"image": f"scans/{case}.nii.gz", "label": f"truth/{case}.nii.gz"}]
        for part, case in {"training": "a", "validation": "b", "test": "c"}.items()
    }
    create_files(
        tmp_path,
        *(f"{directory}/{case}" for directory in ("scans", "truth") for case in "abc"),
        "imagesTs/d",
        "labelsTs/d",
    )
    write_dataset_json(tmp_path, {"liver": 1}, {"0": "CT"}, **lists)
    splits = [member.split for member in load_cohort(tmp_path, DataSettings()).members]
    assert splits == ["train", "validation", "unseen", "unseen"]


def test_descriptor_overrides_the_scheme_of_the_case_id(tmp_path):
    names = [f"plain/FeTS21_1/FeTS21_1_{role}" for role in ("t1", "seg")]
    create_files(tmp_path, *names, "set/imagesTr/FeTS21_1_0000", "set/labelsTr/FeTS21_1")
    for directory in ("plain", "set"):
        write_dataset_json(tmp_path / directory, {"ED": 1, "NCR/NET": 2, "ET": 3})
    (tmp_path / "cases.csv").write_text("case,t1,seg\nFeTS21_1,a.nii,set/labelsTr/FeTS21_1.nii.gz\n")
    (create_files(tmp_path / "linked", "FeTS21_1_t1") / "FeTS21_1_seg.nii.gz").symlink_to(
        tmp_path / "set/labelsTr/FeTS21_1.nii.gz"
    )
    names = ("plain", "plain/FeTS21_1", "set", "set/dataset.json", "cases.csv", "linked")
    for root in (tmp_path / name for name in names):
        for labels in (None, "decathlon", str(tmp_path / "set")):
            assert load_cohort(root, DataSettings(labels=labels)).members[0].case.scheme.name == "decathlon"
        with pytest.raises(FedsegError, match=r"names the scheme brats2023 .*dataset\.json describes"):
            load_cohort(root, DataSettings(labels="brats2023"))


@pytest.mark.parametrize(
    ("labels", "task"),
    [("lesion = 1", "lesion from t2, flair"), ("ED = 1, NCR = 2, ET = 3", "WT, TC, ET from t2, flair")],
)
def test_descriptor_without_channels_takes_them_from_file_names(labels, task, tmp_path):
    create_files(tmp_path, *(f"{case}_{role}" for case in ("p1", "p2") for role in ("t2", "flair", "seg")))
    (tmp_path / "task.toml").write_text(f"labels = {{ {labels} }}\nignore = 7")
    cohort = load_cohort(tmp_path, DataSettings())
    assert (str(cohort.task), cohort.task.has_ignored) == (task, True)


KIDNEY_TASK_TOML = """
channels = { Arterial = "ct", PET = "zscore" }
ignore = 9
mirror_axes = ["left-right"]
[labels]
background = 0
kidney = 1
tumour = 5
stone = 6
[regions]
organ = ["tumour", "kidney"]
tumour = ["tumour"]
"""


def test_task_toml_defines_the_manifest_columns(tmp_path):
    (tmp_path / "task.toml").write_text(KIDNEY_TASK_TOML)
    (tmp_path / "cases.csv").write_text("case,pet,ARTERIAL,label,client\n7,p.nii,a.nii,l.nii,North\n")
    cohort = load_cohort(tmp_path / "cases.csv", DataSettings())
    task = cohort.task
    assert [(item.name, item.normalisation) for item in task.channels] == [("Arterial", "ct"), ("PET", "zscore")]
    assert [(item.name, item.labels) for item in task.regions] == [
        ("organ", ("kidney", "tumour")),
        ("tumour", ("tumour",)),
    ]
    assert (task.overlapping, task.has_ignored, task.mirror_axes) == (True, True, ("left-right",))
    (case,) = (member.case for member in cohort.members)
    assert summarize_files([case], tmp_path) == {"7": ["Arterial=a.nii:None", "PET=p.nii:None", "l.nii"]}
    assert (case.scheme.map_values_to_labels(task), case.scheme.ignore) == ({1: "kidney", 5: "tumour"}, 9)


def test_manifest_with_a_relative_path_is_also_the_partition(tmp_path, monkeypatch):
    (tmp_path / "cases.csv").write_text("case,t1,client\n7,a.nii,North\n")
    monkeypatch.chdir(tmp_path)
    assert load_cohort(Path("cases.csv"), DataSettings()).members[0].client == "North"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"ct"', '"hounsfield"', "channels.Arterial: Input should be 'zscore'"),
        ("ignore", "ignored", "ignored: Extra"),
        ("stone = 6", "stone = 5", "have the same value"),
        ("stone = 6", "stone = inf", "labels.stone"),
        ('= ["tumour"]', '= ["tumor"]', "contains 'tumor'"),
        ('"left-right"', '"x"', "mirror_axes"),
        ("Arterial", "pet", "channel names must be unique"),
        ("[labels]", "[labels", "line 5"),
    ],
)
def test_invalid_task_toml_is_rejected_with_its_cause(old, new, message, tmp_path):
    (tmp_path / "task.toml").write_text(KIDNEY_TASK_TOML.replace(old, new))
    with pytest.raises(FedsegError, match=f"task.toml is not a valid task file .*{message}"):
        read_task_toml(tmp_path / "task.toml")


CT = {"0": "CT"}
CT_AND_PET = {"0": "CT", "1": "PET"}


@pytest.mark.parametrize(
    ("channels", "names", "expected"),
    [
        (CT, ["a", "b"], {"a": ["CT=a.nii.gz:None", None], "b": ["CT=b.nii.gz:None", None]}),
        (CT, ["a_0000", "b_0000"], {"a": ["CT=a_0000.nii.gz:None", None], "b": ["CT=b_0000.nii.gz:None", None]}),
        (CT, ["s_0000", "s_0001"], {f"s_000{n}": [f"CT=s_000{n}.nii.gz:None", None] for n in (0, 1)}),
        (CT, ["a", "a_mask"], {"a": ["CT=a.nii.gz:None", "a_mask.nii.gz"]}),
        (CT, ["images/a", "masks/a"], {"a": ["CT=images/a.nii.gz:None", "masks/a.nii.gz"]}),
        (CT, ["k1/imaging", "k1/segmentation"], {"k1": ["CT=k1/imaging.nii.gz:None", "k1/segmentation.nii.gz"]}),
        (CT, ["k1/ct", "k1/pet"], {"k1": ["CT=k1/ct.nii.gz:None", None]}),
        (CT, ["a_t2", "b_t2"], {f"{case}_t2": [f"CT={case}_t2.nii.gz:None", None] for case in "ab"}),
        (CT_AND_PET, ["a_0000", "a_0001"], {"a": ["CT=a_0000.nii.gz:None", "PET=a_0001.nii.gz:None", None]}),
        (CT_AND_PET, ["a_CT", "a_pet"], {"a": ["CT=a_CT.nii.gz:None", "PET=a_pet.nii.gz:None", None]}),
        (CT_AND_PET, ["a"], {"a": ["CT=a.nii.gz:0", "PET=a.nii.gz:1", None]}),
    ],
)
def test_model_channels_identify_files_without_a_descriptor(channels, names, expected, tmp_path):
    model = write_dataset_json(tmp_path / "model", {"liver": 1}, channels)
    root = create_files(tmp_path / "new", *names)
    assert (
        summarize_files(discover_cases(root, model=build_model_spec(model.task, model.scheme)).cases, root) == expected
    )


@pytest.mark.parametrize(
    "names",
    [
        ["k1/k1_t1", "k1/k1_t2", "k1/k1_flair", "k1/k1_seg"],
        ["k1-t1n", "k1-t2w"],
        ["k1/t1", "k1/t2"],
        ["sub-01/anat/sub-01_T1w", "sub-01/anat/sub-01_T2w"],
    ],
)
def test_single_channel_model_selects_its_modality_or_raises(names, tmp_path):
    root = create_files(tmp_path / "new", *names)
    t2_model = write_dataset_json(tmp_path / "named", {"gland": 1}, {"0": "T2"})
    (case,) = discover_cases(root, model=build_model_spec(t2_model.task, t2_model.scheme)).cases
    assert [source.path for source in case.get_sources(t2_model.task).values()] == [root / f"{names[1]}.nii.gz"]
    mri_model = write_dataset_json(tmp_path / "unnamed", {"gland": 1}, {"0": "MRI"})
    with pytest.raises(FedsegError, match=r"modalities of one case, .* the columns case, MRI"):
        discover_cases(root, model=build_model_spec(mri_model.task, mri_model.scheme))


def test_descriptor_with_other_channels_than_the_model_is_rejected(tmp_path):
    model = write_dataset_json(tmp_path / "model", {"liver": 1}, CT)
    write_dataset_json(create_files(tmp_path / "new", "imagesTs/a_0000"), {"liver": 1}, {"0": "MRI"})
    with pytest.raises(FedsegError, match=r"The model takes CT, but .* declares the channels MRI"):
        discover_cases(tmp_path / "new", model=build_model_spec(model.task, model.scheme))


def test_channel_numbers_that_the_model_does_not_define_are_rejected(tmp_path):
    model = write_dataset_json(tmp_path / "model", {"liver": 1}, CT)
    root = create_files(tmp_path / "new", *(f"{case}_000{number}" for case in "ab" for number in range(4)))
    with pytest.raises(FedsegError, match="numbered as channel 1, but the channels are 0 CT"):
        discover_cases(root, model=build_model_spec(model.task, model.scheme))
    with pytest.raises(FedsegError, match=r"no dataset\.json maps the numbers"):
        discover_cases(root, model=build_model_spec(GLIOMA, None))


def write_organ_task(root):
    (root / "task.toml").write_text('channels = ["CT"]\n[labels]\norgan = 1\n')


def create_nii_files(root, names):
    create_files(root, *(f"{name}.nii" for name in names.split()))


@pytest.mark.parametrize(
    ("scan", "label", "case_id"),
    [
        ("volume-{}", "segmentation-{}", "volume-{}"),
        ("part1/volume-{}", "segmentations/segmentation-{}", "volume-{}"),
        ("img/img000{}", "label/label000{}", "img000{}"),
        ("data/PANCREAS_001{}", "annotated/label001{}", "PANCREAS_001{}"),
        ("image_000{}", "label_000{}", "image_000{}"),
        ("images/seg_{}", "labels/seg_{}", "seg_{}"),
        ("ct_00{}", "ground_truth_{}", "ct_00{}"),
        ("p{}_CT", "p{}__seg", "p{}"),
        ("p{}_CT", "p{}_seg.", "p{}"),
        ("p{}_CT", "p{}_seg_", "p{}"),
        ("p{}__CT", "p{}_seg", "p{}"),
        ("p{0}/p{0}_CT", "p{0}/p{0}_tumor__seg", "p{}"),
        ("liver_{}_CT", "liver__{}_mask", "liver_{}"),
        ("images/p{}__0000", "labels/p{}", "p{}"),
    ],
)
def test_labels_are_paired_with_their_scans(scan, label, case_id, tmp_path):
    write_organ_task(tmp_path)
    create_nii_files(tmp_path, " ".join(name.format(index) for index in range(3) for name in (scan, label)))
    expected = {
        case_id.format(index): [f"CT={scan.format(index)}.nii:None", f"{label.format(index)}.nii"] for index in range(3)
    }
    assert summarize_files(discover_cases(tmp_path).cases, tmp_path) == expected


def test_prefixed_label_is_never_an_image(tmp_path):
    write_organ_task(tmp_path)
    create_nii_files(tmp_path, "volume-1 segmentation-1 segmentation-2")
    for labels_only in (False, True):
        labels = {case.id: case.label.name for case in discover_cases(tmp_path, labels_only=labels_only).cases}
        assert labels == {"volume-1": "segmentation-1.nii"} | (
            {"segmentation-2": "segmentation-2.nii"} if labels_only else {}
        )


def test_unlabeled_4d_file_is_skipped(tmp_path, caplog):
    write_organ_task(tmp_path)
    create_nii_files(tmp_path, "p1/p1_frame01 p1/p1_frame01_gt p2/p2_frame01")
    write_nifti(tmp_path / "p1/p1_4d.nii.gz", np.zeros((4, 4, 4, 30), np.uint8), np.eye(4))
    assert [case.id for case in discover_cases(tmp_path).cases] == ["p1_frame01", "p2_frame01"]
    assert "skipped: p1/p1_4d.nii.gz" in caplog.text
    write_nifti(tmp_path / "named/perfusion_CT.nii.gz", np.zeros((4, 4, 4, 3), np.uint8), np.eye(4))
    create_nii_files(tmp_path / "named", "p3_CT p3_seg")
    assert [case.id for case in discover_cases(tmp_path / "named").cases] == ["p3"]


def test_environment_variables_in_listed_paths_are_expanded(tmp_path, monkeypatch):
    create_nii_files(tmp_path, "store/a store/a_label")
    entries = {"a": {"images": ["$STORE/a.nii"], "label": "${STORE}/a_label.nii"}}
    write_dataset_json(tmp_path / "data", {"background": 0, "organ": 1}, {"0": "CT"}, dataset=entries)
    with pytest.raises(FedsegError, match="variable STORE, which is not set"):
        discover_cases(tmp_path / "data")
    monkeypatch.setenv("STORE", str(tmp_path / "store"))
    assert summarize_files(discover_cases(tmp_path / "data").cases, tmp_path) == {
        "a": ["CT=store/a.nii:None", "store/a_label.nii"]
    }


def test_task_toml_next_to_a_manifest_overrides_the_dataset_json_of_its_labels(tmp_path):
    write_dataset_json(tmp_path / "raw", {"background": 0, "liver": 1, "tumour": 2}, {"0": "MRI"})
    create_nii_files(tmp_path, "raw/imagesTr/a_0000 raw/labelsTr/a")
    write_organ_task(tmp_path)
    (tmp_path / "cases.csv").write_text("case,CT,seg\na,raw/imagesTr/a_0000.nii,raw/labelsTr/a.nii\n")
    assert str(load_cohort(tmp_path / "cases.csv", DataSettings()).task) == "organ from CT"
