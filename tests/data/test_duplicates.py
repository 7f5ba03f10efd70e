import itertools
import json

import numpy as np
import pytest
from scipy import ndimage

from fedseg.data.discovery import discover_cases
from fedseg.data.duplicates import compute_signature, find_matches
from fedseg.data.io import LoadedCase, load_case, with_zero_background
from fedseg.imaging.geometry import Grid, compute_bounding_box
from fedseg.imaging.nifti import read_volume
from fedseg.imaging.resampling import resample
from fedseg.tasks.brats.task import GLIOMA
from fedseg.tasks.task import Channel
from tests.helpers import MODALITIES, ROOT


def sign_image(image, spacing, channels=MODALITIES):
    task = GLIOMA.model_copy(update={"channels": tuple(Channel(name=name) for name in channels)})
    grid = Grid(image.shape[:0:-1], np.diag([*spacing[::-1], 1.0]))
    box = compute_bounding_box((image != 0).any(axis=0))
    return compute_signature(
        LoadedCase(np.asarray(image[:, *box], np.float32), box, grid, None, is_synthetic=False), task
    )


def find_pairs(queries, references):
    return [(match.query_index, match.reference_index) for match in find_matches(queries, references)]


def make_identity_pairs(signatures):
    return [(index, index) for index in range(len(signatures))]


def load_cases(root):
    return {case.id: load_case(case, GLIOMA, with_label=False) for case in discover_cases(root).cases}


@pytest.fixture(scope="module")
def brains(real_data):
    return load_cases(real_data / "fets2021-2mm")


@pytest.fixture(scope="module")
def originals(brains):
    return [compute_signature(scans, GLIOMA) for scans in brains.values()]


def add_outlier_voxel(image):
    image = np.pad(image, [(0, 0), (5, 0), (0, 11), (20, 0)])
    image[0, 0, -1, 0] = 1
    return image


def crop_center(image):
    """Return the central 128 mm of `image`, whose spacing is 2 mm."""
    starts = [max(0, size // 2 - 32) for size in image.shape[1:]]
    return image[:, *(slice(start, start + 64) for start in starts)]


def with_bias_and_noise(image):
    noise = np.random.default_rng(0).standard_normal(image.shape, np.float32)
    return image * (np.linspace(0.8, 1.2, image.shape[-1], dtype=np.float32) + 0.05 * noise)


# A function that returns the altered image and the spacing in its header.
ALTERATIONS = {
    "a stray voxel": lambda image: (add_outlier_voxel(image), (2, 2, 2)),
    "other axes": lambda image: (image.transpose(0, 3, 1, 2)[:, :, ::-1], (2, 2, 2)),
    "a 128 mm crop": lambda image: (crop_center(image), (2, 2, 2)),
    "a crop with an identity affine": lambda image: (crop_center(image)[:, :, ::-1, ::-1], (1, 1, 1)),
    "6 mm slices": lambda image: (resample(image, (3, 1, 1)), (6, 2, 2)),
    "every third slice, of unknown thickness": lambda image: (image[:, ::3], (1, 1, 1)),
    "a bias field and noise": lambda image: (with_bias_and_noise(image), (2, 2, 2)),
    "two modalities": lambda image: (image * np.float32([0, 1, 0, 1]).reshape(4, 1, 1, 1), (2, 2, 2)),
}


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_altered_real_scan_matches_only_its_original(alteration, brains, originals):
    altered = [sign_image(*ALTERATIONS[alteration](scans.image)) for scans in brains.values()]
    assert find_pairs(altered, originals) == make_identity_pairs(originals)


def test_real_scans_match_across_release_and_resolution(real_data, brains, originals):
    fine = {case: compute_signature(scans, GLIOMA) for case, scans in load_cases(real_data / "brats2018-1mm").items()}
    crosswalk = (real_data / "partitions/fets2021_crosswalk.csv").read_text().splitlines()
    expected = {(row[4], row[0]) for row in (line.split(",") for line in crosswalk)}
    actual = {(list(fine)[row], list(brains)[column]) for row, column in find_pairs(list(fine.values()), originals)}
    assert actual == expected & set(itertools.product(fine, brains))
    assert len(actual) == 8


@pytest.mark.parametrize("name", ["hippocampus", "prostate"])
def test_similar_scans_of_other_organs_do_not_match(real_data, name):
    volumes = map(read_volume, sorted((real_data / name / "imagesTr").glob("*.nii.gz")))
    signatures = [sign_image(volume.voxels[None], volume.grid.spacing, ["MRI"]) for volume in volumes]
    assert len(signatures) > 30
    assert find_pairs(signatures, signatures) == make_identity_pairs(signatures)


def test_channels_are_compared_by_name(cohort):
    image = next(iter(load_cases(cohort).values())).image
    references = [sign_image(image, (4, 4, 4))]
    assert find_pairs([sign_image(image[[3, 0]], (4, 4, 4), ["FLAIR", "T1"])], references) == [(0, 0)]
    assert find_pairs([sign_image(image[:1], (4, 4, 4), ["CT"]), ""], references) == []


@pytest.mark.parametrize("shape", [(24, 24, 24), (1, 40, 40)])
def test_phantoms_and_single_slices_match_only_their_exact_copies(shape):
    images = np.ones((5, 1, *shape), np.float32)
    for shift, image in enumerate(images):
        image[0, :8, 4 + shift : 12 + shift, 8:16] = 2
    signatures = [sign_image(image, (1, 1, 1), ["CT"]) for image in images]
    assert find_pairs(signatures, signatures) == make_identity_pairs(signatures)


def test_format_1_signatures_match_current_signatures(cohort):
    stored_cases = json.loads((ROOT / "tests/stored/format-1/plan.json").read_text())["cases"]
    old = [case["signature"] for case in stored_cases]
    scans = load_cases(cohort)
    new = [compute_signature(scans[case["case"]], GLIOMA) for case in stored_cases]
    assert find_pairs(new, old) == find_pairs(old, new) == make_identity_pairs(old)
    assert find_pairs([sign_image(scans[stored_cases[2]["case"]].image[1:], (4, 4, 4), MODALITIES[1:])], old) == [
        (0, 2)
    ]


def sign_single_scan(scan, normalization, spacing=(2, 2, 2)):
    task = GLIOMA.model_copy(update={"channels": (Channel(name="scan", normalisation=normalization),), "checks": None})
    grid = Grid(scan.shape[::-1], np.diag([*spacing[::-1], 1.0]))
    return compute_signature(LoadedCase(scan[None].astype(np.float32), (), grid, None, is_synthetic=False), task)


def to_ct(brain):
    return np.where(brain > 0, 35 * brain / np.median(brain[brain > 0]), -1000)


def add_noise(scan, std):
    return scan + std * np.random.default_rng(int(abs(scan).sum())).standard_normal(scan.shape, np.float32)


def to_padded_head_ct(brain):
    head = np.where(ndimage.maximum_filter(brain > 0, 5) & (brain <= 0), 1100, to_ct(brain))
    rows, columns = np.ogrid[-1 : 1 : brain.shape[1] * 1j, -1 : 1 : brain.shape[2] * 1j]
    return np.where(np.hypot(rows, columns) > 1.1, -3024, add_noise(head, 2))


# A function that adds a background to a brain, and the normalization of the result.
BACKGROUNDS = {
    "constant air": (to_ct, "ct"),
    "skull, noisy air and padding": (to_padded_head_ct, "ct"),
    "MRI noise": (lambda brain: abs(add_noise(brain, 0.03 * np.median(brain[brain > 0]))), "zscore"),
}


@pytest.fixture(scope="module", params=BACKGROUNDS)
def heads(request, brains):
    """Return the scans of 10 patients on one grid, their normalization, and their signatures."""
    add_background, normalization = BACKGROUNDS[request.param]
    scans = []
    for case in list(brains.values())[:10]:
        brain = np.zeros(case.grid.shape, np.float32)
        brain[case.bounding_box] = case.image[0]
        scans.append(add_background(brain[:, 10:-10, 15:-15]))
    return scans, normalization, [sign_single_scan(scan, normalization) for scan in scans]


def test_scans_with_a_background_match_their_altered_copies_only(heads):
    scans, normalization, signatures = heads
    assert find_pairs(signatures, signatures) == make_identity_pairs(signatures)
    copies = [
        sign_single_scan(scans[0].transpose(2, 0, 1)[:, ::-1], normalization),
        sign_single_scan(scans[1][15:, 15:-15], normalization),
        sign_single_scan(resample(scans[2][None, :76], (2, 1, 1))[0], normalization, (4, 2, 2)),
    ]
    assert find_pairs(copies, signatures) == make_identity_pairs(copies)


def test_format_2_signatures_match_their_scans_despite_a_background(heads):
    *_, signatures = heads
    stored = [json.dumps({key: json.loads(text)[key] for key in ("spectra", "old")}) for text in signatures[:7]]
    assert find_pairs(signatures, stored) == make_identity_pairs(stored)


def test_smoothed_copy_of_a_padded_ct_matches_under_mri_normalisation(brains):
    scans = [to_padded_head_ct(case.image[0]) for case in list(brains.values())[:3]]
    *signatures, copy = (
        sign_single_scan(with_zero_background(scan), "zscore")
        for scan in (*scans, ndimage.gaussian_filter(scans[0], 0.4))
    )
    assert json.loads(copy)["foreground"]
    assert find_pairs([copy], signatures) == [(0, 0)]


def test_real_ct_in_a_narrow_window_matches_its_smoothed_and_noisy_copies(real_data):
    scan = read_volume(real_data / "formats/dicom/ibsi-sts/nifti/STS_008/CT_image.nii.gz").voxels.clip(-17, 201)
    copies = (ndimage.gaussian_filter(scan.astype(np.float32), 0.4), add_noise(scan, 3))
    original, *signatures = (sign_single_scan(voxels, "ct") for voxels in (scan, *copies))
    assert find_pairs(signatures, [original]) == [(0, 0), (1, 0)]
