"""The file names of public collections and tools. The files are empty, because discovery reads only their names."""

import pytest

import fedseg
from fedseg.data.cohort.loading import load_cohort
from fedseg.data.config import DataSettings
from fedseg.data.discovery import discover_cases
from fedseg.errors import FedsegError
from fedseg.tasks.config import TaskSettings
from tests.data.discovery.helpers import create_files
from tests.helpers import MODALITIES

ROLES = (*MODALITIES, "seg")


def build_names(prefix, suffixes):
    return [prefix + suffix for suffix in suffixes.split()]


UCSF = "UCSF-PDGM-0004_nifti/UCSF-PDGM-0004_"
TCGA = "TCGA-02-0006/TCGA-02-0006_1996.08.23_"
UPENN = "UPENN-GBM-00001_11"
BIDS = "sub-01/ses-1/anat/sub-01_ses-1_"
# The case id, its files in the order of ROLES, and the files that must be skipped.
COLLECTIONS = {
    "UCSF-PDGM": (
        "UCSF-PDGM-0004",
        build_names(UCSF, "T1 T1c T2 FLAIR tumor_segmentation"),
        build_names(UCSF, "T1_bias T1c_bias ADC DTI_eddy_L1 brain_segmentation brain_parenchyma_segmentation"),
    ),
    "UCSF-PDGM, bias-corrected": (
        "UCSF-PDGM-0004",
        build_names(UCSF, "T1_bias T1c_bias T2_bias FLAIR_bias tumor_segmentation"),
        [],
    ),
    "TCGA": (
        "TCGA-02-0006_1996.08.23",
        build_names(TCGA, "t1 t1Gd t2 flair GlistrBoost_ManuallyCorrected"),
        [TCGA + "GlistrBoost"],
    ),
    "UPenn-GBM": (
        UPENN,
        [*build_names(f"images_structural/{UPENN}/{UPENN}_", "T1 T1GD T2 FLAIR"), f"images_segm/{UPENN}_segm"],
        [
            f"automated_segm/{UPENN}_automated_approx_segm",
            f"images_structural_unstripped/{UPENN}/{UPENN}_T1_unstripped",
            f"images_DTI/{UPENN}/{UPENN}_DTI_FA",
            f"other_tool/{UPENN}_unet_seg",
        ],
    ),
    "FeTS tool": ("P7", build_names("P7/P7_", "brain_t1 brain_t1ce brain_t2 brain_flair annotation_final_seg"), []),
    "FeTS tool, bare label": (
        "P7",
        [*build_names("P7/P7_brain_", "t1 t1ce t2 flair"), "P7/annotation_final_seg"],
        ["P7/P7_brain_mask"],
    ),
    "MU-Glioma-Post": (
        "PatientID_0003_Timepoint_1",
        build_names(
            "PatientID_0003/Timepoint_1/PatientID_0003_Timepoint_1_",
            "brain_t1n brain_t1c brain_t2w brain_t2f tumorMask",
        ),
        [],
    ),
    "BIDS": (
        "sub-01_ses-1",
        [*build_names(BIDS, "T1w ce-gad_T1w T2w acq-3d_FLAIR"), f"derivatives/manual/{BIDS}desc-tumor_dseg"],
        [f"derivatives/manual/{BIDS}desc-brain_mask", BIDS + "ce-gad_FLAIR"],
    ),
    "BIDS derivatives": (
        "sub-01_ses-1",
        build_names(f"derivatives/{BIDS}", "desc-brain_T1w acq-gd_desc-brain_T1w desc-brain_T2w desc-brain_FLAIR seg"),
        build_names(BIDS, "T1w acq-gd_T1w T2w FLAIR"),
    ),
    "BrainLes": (
        "P7",
        [*(f"P7/raw_bet_dir/{name}_bet_raw" for name in ("t1", "t1c", "t2", "fla")), "P7/seg"],
        ["P7/t1c", "P7/raw_skull_dir/t1c_skull_raw", "P7/norm_bet_dir/t1c_bet_normalized"],
    ),
    "BrainLes, with ids": (
        "P7",
        [*(f"P7_brainles/raw_bet/P7_{name}_bet_raw" for name in ("t1", "t1c", "t2", "fla")), "labels/P7"],
        ["predictions/P7"],
    ),
    "an id that ends like a label": ("p1_tumor", build_names("p1_tumor_", "t1 t1ce t2 flair seg"), []),
    "a hospital": ("P7", build_names("P7/NIfTI/", "T1_pre T1_post T2 T2_FLAIR tumour_mask"), ["P7/NIfTI/mask"]),
}


@pytest.mark.parametrize("name", COLLECTIONS)
def test_collection_layout_yields_its_case_and_reports_other_files(name, tmp_path, caplog):
    case_id, expected_names, skipped_names = COLLECTIONS[name]
    discovery = discover_cases(create_files(tmp_path, *expected_names, *skipped_names))
    (case,) = discovery.cases
    assert (case.id, discovery.problems) == (case_id, [])
    paths = [*(case.images[modality].path for modality in MODALITIES), case.label]
    assert paths == [tmp_path / f"{stem}.nii.gz" for stem in expected_names]
    assert [stem for stem in skipped_names if f"{stem}.nii.gz" not in caplog.text] == []
    assert ("manifest" in caplog.text) == bool(skipped_names)
    assert [case.label for case in discover_cases(tmp_path, labels_only=True).cases] == [case.label]


def test_automated_label_is_not_ground_truth(tmp_path, caplog):
    _, expected_names, skipped_names = COLLECTIONS["UPenn-GBM"]
    unverified_names = [name.replace("00001", "00002") for name in (*expected_names[:4], skipped_names[0])]
    cohort = load_cohort(create_files(tmp_path, *expected_names, *unverified_names), DataSettings())
    assert [member.case.id for member in cohort.members] == [UPENN]
    assert "no manually corrected label, and are excluded: UPENN-GBM-00002_11" in caplog.text


@pytest.mark.parametrize(
    ("directory", "pattern"),
    [
        ("NIfTI", "{}"),
        ("nii/preprocessed", "{}"),
        ("Konvertiert", "{}"),
        ("baseline/anat", "{}_baseline"),
        ("2024-03-01", "{}_2024-03-01"),
    ],
)
def test_generic_or_visit_directory_takes_the_patient_id(directory, pattern, tmp_path):
    create_files(tmp_path, *(f"{patient}/{directory}/{role}" for patient in ("P1", "P2") for role in ROLES))
    expected = [pattern.format(patient) for patient in ("P1", "P2")]
    assert [case.id for case in discover_cases(tmp_path).cases] == expected
    assert [discover_cases(tmp_path / patient / directory).cases[0].id for patient in ("P1", "P2")] == expected


def test_duplicate_directory_ids_are_prefixed_with_the_site(tmp_path):
    create_files(
        tmp_path, *(f"{directory}/{role}" for directory in ("north/01", "north/02", "south/01") for role in ROLES)
    )
    cases = discover_cases(tmp_path).cases
    assert {case.id: case.label.parent for case in cases} == {
        "02": tmp_path / "north/02",
        "north_01": tmp_path / "north/01",
        "south_01": tmp_path / "south/01",
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("p1/mprage.nii", r"p1/mprage\.nii\. .* manifest"),
        ("p1/series/1.3.12.210", "Expected DICOM series"),
        ("p1/t1.mgz", r"unsupported format.* p1/t1\.mgz"),
        ("cases.zip", r"Extract the archive\(s\) cases\.zip"),
    ],
)
def test_unsupported_files_are_reported_with_a_fix(name, message, tmp_path):
    (create_files(tmp_path, name) / name).write_bytes(bytes(128) + b"DICM" * ("series" in name))
    with pytest.raises(FedsegError, match=message):
        fedseg.check(tmp_path)


def test_check_reports_skipped_files(writable_cohort, cli):
    create_files(writable_cohort, "late/mprage", "later/IM1.dcm")
    result = cli("check", writable_cohort)
    assert result.exit_code == 0
    assert "late/mprage.nii.gz" in result.stderr
    assert "1 DICOM file(s) are skipped" in result.stderr


def test_channels_missing_from_every_case_are_dropped_from_the_task(tmp_path, caplog):
    def load_channel_names(root=tmp_path, **task_settings):
        return load_cohort(root, DataSettings(), task_settings=TaskSettings(**task_settings)).task.channel_names

    create_files(
        tmp_path, *(f"{case}/{role}" for case in ("p1", "p2") for role in ("t1ce", "flair", "seg", "brainmask"))
    )
    assert load_channel_names() == ("t1ce", "flair")
    assert "Every case has only t1ce, flair" in caplog.text
    assert load_channel_names(tmp_path / "p1") == MODALITIES
    with pytest.raises(FedsegError, match="contains 't1', but the data has only t1ce, flair"):
        fedseg.run("fets-centralized", tmp_path, tmp_path / "run")

    create_files(tmp_path, "p1/mprage", "p2/mprage")
    assert load_channel_names() == MODALITIES
    assert load_channel_names(channels=["FLAIR,t1ce"]) == ("t1ce", "flair")
    (tmp_path / "cases.csv").write_text("case,t1c,flair\n1,a.nii,b.nii\n2,c.nii,d.nii\n")
    assert load_channel_names(tmp_path / "cases.csv") == ("t1ce", "flair")
    (tmp_path / "cases.csv").write_text("case,t1c,flair,mprage\n1,a.nii,b.nii,e.nii\n2,c.nii,d.nii,f.nii\n")
    assert load_channel_names(tmp_path / "cases.csv") == MODALITIES
