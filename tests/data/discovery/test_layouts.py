"""Every layout must give the same arrays as the FeTS one."""

import json
import shutil
import tempfile
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase, digits

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedseg
from fedseg.data.discovery import discover_cases
from fedseg.data.discovery.task_inference import infer_schemes
from fedseg.data.io import load_case
from fedseg.errors import FedsegError
from fedseg.tasks.brats.task import GLIOMA
from tests.helpers import MODALITIES, get_scan_path, read_nifti, write_nifti

ROLES = (*MODALITIES, "seg")
NAMES_2023 = dict(zip(ROLES, ("t1n", "t1c", "t2w", "t2f", "seg"), strict=True))
# Lookup tables from the FeTS label values 0 to 4.
FETS_TO_2023, FETS_TO_DECATHLON = np.array([0, 1, 2, 0, 3], np.uint8), np.array([0, 2, 1, 0, 3], np.uint8)


def build_writer(pattern, label=None, relabel=None, names=None):
    def write_layout(root, arrays, affine):
        for role, voxels in arrays.items():
            name = (label if role == "seg" and label else pattern).format(names[role] if names else role)
            write_nifti(root / name, relabel[voxels] if role == "seg" and relabel is not None else voxels, affine)
        return root

    return write_layout


def write_decathlon_layout(root, arrays, affine):
    order = {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"}
    labels = {"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"}
    stacked = np.stack([arrays[role] for role in ("flair", "t1", "t1ce", "t2")], axis=-1)
    write_nifti(root / "imagesTr/BRATS_001.nii.gz", stacked, affine)
    write_nifti(root / "labelsTr/BRATS_001.nii.gz", FETS_TO_DECATHLON[arrays["seg"]], affine)
    (root / "imagesTr/._BRATS_002.nii.gz").write_bytes(b"from a Mac")
    (root / "dataset.json").write_text(json.dumps({"modality": order, "labels": labels}))
    return root


def build_nnunet_writer(labels, relabel):
    def write_layout(root, arrays, affine):
        order = ("flair", "t2", "t1", "t1ce")
        for index, role in enumerate(order):
            write_nifti(root / f"Dataset137/imagesTr/x_1_{index:04d}.nii.gz", arrays[role], affine)
        write_nifti(root / "Dataset137/labelsTr/x_1.nii.gz", relabel[arrays["seg"]], affine)
        descriptor = {"channel_names": dict(enumerate(map(str.upper, order))), "labels": labels}
        (root / "Dataset137/dataset.json").write_text(json.dumps(descriptor))
        return root

    return write_layout


def write_fets_tool_layout(root, arrays, affine):
    build_writer("Patient_001/Patient_001_brain_{}.nii.gz", "Patient_001/Patient_001_final_seg.nii.gz")(
        root, arrays, affine
    )
    write_nifti(root / "Patient_001/SegmentationsForQC/Patient_001_seg.nii.gz", arrays["seg"] * 0, affine)
    return root


def write_cluttered_layout(root, arrays, affine):
    build_writer("FeTS21_1/FeTS21_1_{}.nii.gz")(root, arrays, affine)
    for name in ("mask", "FeTS21_1_flair_bet", "FeTS21_1_pred_seg", "registered_t1", "._FeTS21_1_t1"):
        write_nifti(root / f"FeTS21_1/{name}.nii.gz", arrays["seg"] * 0, affine)
    return root


def write_linked_layout(root, arrays, affine):
    build_writer("store/FeTS21_1/FeTS21_1_{}.nii.gz")(root, arrays, affine)
    (root / "view").mkdir()
    (root / "view/FeTS21_1").symlink_to(root / "store/FeTS21_1")
    (root / "view/loop").symlink_to(root / "view")
    return root / "view"


def write_manifest_layout(root, arrays, affine):
    build_writer("exports/series {} final.nii")(root, arrays, affine)
    paths = ";".join(f"exports\\series {role} final.nii" for role in ROLES)
    (root / "cases.csv").write_text(f"\ufeffOur cases\r\nCase;T1;T1c;T2;FLAIR;Label\r\n\r\nAnné;{paths}\r\n")
    return root / "cases.csv"


LAYOUTS = {
    "doubled root": build_writer("FeTS2022/FeTS2022/FeTS2022_00000/FeTS2022_00000_{}.nii.gz"),
    "brats 2018": build_writer("HGG/Brats18_CBICA_AAB_1/Brats18_CBICA_AAB_1_{}.nii"),
    "brats 2020, case 355": build_writer(
        "BraTS20_Training_355/BraTS20_Training_355_{}.nii", "BraTS20_Training_355/W39_1998.09.19_Segm.nii"
    ),
    "brats 2021, loose": build_writer("BraTS2021_00000_{}.nii.gz"),
    "brats 2021, unzipped": build_writer("BraTS2021_00377/BraTS2021_00377_{0}.nii/00000377_brain_{0}.nii"),
    "brats 2023": build_writer(
        "BraTS-GLI-00000-000/BraTS-GLI-00000-000-{}.nii.gz", relabel=FETS_TO_2023, names=NAMES_2023
    ),
    "brats 2024": build_writer(
        "BraTS-GLI-00005-100/BraTS-GLI-00005-100-{}.nii.gz", relabel=FETS_TO_2023, names=NAMES_2023
    ),
    "bare names": build_writer("site é/patient 1/{}.nii.gz"),
    "upper case": build_writer("p1/P1_{}.NII.GZ", names={role: role.upper() for role in ROLES}),
    "decathlon": write_decathlon_layout,
    "nnunet regions": build_nnunet_writer(
        {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": 3}, FETS_TO_DECATHLON
    ),
    "nnunet, own values": build_nnunet_writer(
        {"background": 0, "necrosis": 1, "edema": 2, "enhancing": 3}, FETS_TO_2023
    ),
    "fets tool": write_fets_tool_layout,
    "cluttered": write_cluttered_layout,
    "linked": write_linked_layout,
    "manifest": write_manifest_layout,
}


@pytest.fixture(scope="module", params=["synthetic", "real"])
def original(request, cohort):
    root, case = cohort, "FeTS21_Test_130"
    if request.param == "real":
        root, case = request.getfixturevalue("real_data") / "fets2021-2mm", "FeTS21_Training_014"
    arrays = {role: read_nifti(get_scan_path(root, case, role))[0] for role in ROLES}
    arrays["seg"] = arrays["seg"].astype(np.uint8)
    return arrays, read_nifti(get_scan_path(root, case, "t1"))[1], read_single_case(root / case)


def read_single_case(root):
    discovery = discover_cases(root)
    assert discovery.problems == []
    (case,) = infer_schemes(discovery, discovery.cases)
    return load_case(case, GLIOMA, with_label=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_the_same_arrays(layout, original, tmp_path):
    arrays, affine, expected = original
    scans = read_single_case(LAYOUTS[layout](tmp_path, arrays, affine))
    assert np.array_equal(scans.image, expected.image)
    assert np.array_equal(scans.label_map, expected.label_map)
    assert set(np.unique(scans.label_map)) == {0, 1, 2, 3}


def test_numbered_images_without_dataset_json_are_rejected(tmp_path):
    for channel in range(4):
        write_nifti(tmp_path / f"x_{channel:04d}.nii.gz", np.ones((2, 2, 2), np.uint8), np.eye(4))
    with pytest.raises(FedsegError, match=r"x_0000\.nii\.gz .* no dataset\.json maps the numbers"):
        discover_cases(tmp_path)


@pytest.mark.parametrize("axes", ["RAS", "ASL", "IRP"])
def test_orientation_of_images_and_label_does_not_change_the_arrays(axes, original, tmp_path):
    arrays, affine, expected = original
    for role, voxels in arrays.items():
        target = nib.orientations.axcodes2ornt("SLA" if role == "seg" else axes)
        transform = nib.orientations.ornt_transform(nib.io_orientation(affine), target)
        nib.save(nib.Nifti1Image(voxels, affine).as_reoriented(transform), tmp_path / f"FeTS21_1_{role}.nii")
    scans = read_single_case(tmp_path)
    assert np.array_equal(scans.image, expected.image)
    assert np.array_equal(scans.label_map, expected.label_map)


def test_ambiguous_label_scheme_requires_the_labels_option(original, tmp_path):
    arrays, affine, expected = original
    build_writer("p1/{}.nii.gz", relabel=FETS_TO_DECATHLON)(tmp_path, arrays, affine)
    with pytest.raises(fedseg.FedsegError, match="--labels"):
        read_single_case(tmp_path)
    (case,) = discover_cases(tmp_path, "decathlon").cases
    assert np.array_equal(load_case(case, GLIOMA, with_label=True).label_map, expected.label_map)


def test_resection_cavity_is_in_no_region(original, tmp_path):
    arrays, affine, expected = original
    cavity_for_core = np.array([0, 4, 2, 0, 3], np.uint8)
    build_writer("BraTS-GLI-00005-101-{}.nii.gz", relabel=cavity_for_core, names=NAMES_2023)(tmp_path, arrays, affine)
    assert np.array_equal(
        read_single_case(tmp_path).label_map, np.where(expected.label_map == 2, 0, expected.label_map)
    )


def test_duplicate_case_id_is_reported(writable_cohort):
    shutil.copytree(writable_cohort / "FeTS21_Test_130", writable_cohort / "backup" / "FeTS21_Test_130")
    (problem,) = discover_cases(writable_cohort).problems
    assert problem.startswith("FeTS21_Test_130: two")


CASE_IDS = st.tuples(
    st.sampled_from(ascii_uppercase + "é"),
    st.text(ascii_lowercase + digits + " _-", max_size=8),
    st.sampled_from(digits),
).map("".join)


@given(
    ids=st.sets(CASE_IDS, min_size=1, max_size=5),
    separator=st.sampled_from("_-"),
    nesting=st.sampled_from(["", "{}/", "a/b/{}/"]),
    extension=st.sampled_from([".nii", ".nii.gz", ".NII.GZ"]),
)
def test_discovery_finds_exactly_the_cases_written(ids, separator, nesting, extension):
    with tempfile.TemporaryDirectory() as root:
        paths = {
            (case, role): Path(root, nesting.format(case), case + separator + role + extension)
            for case in ids
            for role in ROLES
        }
        for path in paths.values():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        cases = discover_cases(Path(root)).cases
    image_paths = {(case.id, role): source.path for case in cases for role, source in case.images.items()}
    assert image_paths | {(case.id, "seg"): case.label for case in cases} == paths


def test_dataset_json_applies_to_its_subdirectories(cohort, tmp_path):
    label, affine = read_nifti(get_scan_path(cohort, "FeTS21_Test_130", "seg"))
    LAYOUTS["nnunet regions"](tmp_path, dict.fromkeys(ROLES, label), affine)
    assert [case.scheme.name for case in discover_cases(tmp_path / "Dataset137/labelsTr", labels_only=True).cases] == [
        "decathlon"
    ]
    assert [case.list_missing_channels(GLIOMA) for case in discover_cases(tmp_path / "Dataset137/imagesTr").cases] == [
        []
    ]


def test_brain_masks_and_predictions_are_not_ground_truth(tmp_path, caplog):
    names = [f"{case}/{case}_{role}" for case in ("p1", "p2", "p3") for role in MODALITIES]
    names += [
        "p1/p1_seg",
        "tool/p1_seg",
        "p2/p2_brain_seg",
        "labels/p3_seg",
        *(f"p1/later_{role}" for role in MODALITIES),
    ]
    for path in (tmp_path / f"{name}.nii" for name in names):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert [case.label for case in discover_cases(tmp_path).cases] == [
        tmp_path / "p1/p1_seg.nii",
        None,
        tmp_path / "labels/p3_seg.nii",
    ]
    assert "1 label(s) are in a different directory from their images" in caplog.text
    assert "the images of later in it are skipped" in caplog.text
