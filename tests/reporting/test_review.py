"""The review page, in Chromium. The browser has no network, and opens the page from disk."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from nibabel.eulerangles import euler2mat
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.ui import Select, WebDriverWait

from fedseg.data.case import Case, Source
from fedseg.data.io import load_case
from fedseg.imaging.nifti import as_volume
from fedseg.reporting import review
from fedseg.reporting.colors import get_label_colors, parse_color
from fedseg.tasks.spec import build_task
from fedseg.tasks.task import Channel, IntensityWindow, Region

MARKUP = "</script><img src=x onerror=alert(1)>"
TASK = build_task([Channel(name="t2"), Channel(name=f"pd {MARKUP}")], ["right kidney", MARKUP, "absent"])
KIDNEY_COLOR, CYST_COLOR, _ = map(parse_color, get_label_colors(TASK.labels).values())
WHITE = (255, 255, 255)
AXIAL, CORONAL, SAGITTAL = range(3)
ROTATED = from_matvec(euler2mat(x=np.radians(25)) @ np.diag([2, 2, 4]))
TILTED = from_matvec(np.array([[2, 0, 0], [0, 2 * np.cos(0.4), 0], [0, 2 * np.sin(0.4), 4]]))
FIND_PIXELS = """
const [canvas, color] = arguments;
const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
const points = [];
for (let index = 0; index < data.length / 4; index++) {
  if (color.every((value, band) => Math.abs(data[4 * index + band] - value) < 30)) {
    points.push([(index % canvas.width) - canvas.width / 2, Math.floor(index / canvas.width) - canvas.height / 2]);
  }
}
return points;
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    namespace = ["unshare", "--map-current-user", "--net"]
    if not (chromium and driver and shutil.which("unshare")) or subprocess.run([*namespace, "true"]).returncode:
        (pytest.fail if os.environ.get("FEDSEG_TEST_BROWSER") else pytest.skip)(
            "needs chromium, its driver and unshare"
        )
    launcher = tmp_path_factory.mktemp("browser") / "chromium"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join([*namespace, chromium])} "$@"\n')
    launcher.chmod(0o700)
    options = webdriver.ChromeOptions()
    options.binary_location = str(launcher)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["headless", "remote-debugging-pipe", "disable-gpu", "disable-background-networking"]
    flags += ["window-size=1200,800", *(["no-sandbox"] if os.geteuid() == 0 else [])]
    for flag in flags:
        options.add_argument(f"--{flag}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SE_AVOID_STATS", "true")
        patch.setenv("SE_OFFLINE", "true")
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as instance:
            yield instance


def write_case(directory, images, label_map, affine, task=TASK, case_id="case", confidence=0.9):
    """Write the page with a case whose `images` and `label_map` are in the axis order of `affine`."""
    volumes = {Path(name): as_volume(image, name, affine) for name, image in zip("ab", images, strict=False)}
    case = Case(case_id, dict(zip(task.channel_names, map(Source, volumes), strict=True)))
    scans = load_case(case, task, with_label=False, reader=volumes.get)
    summary = {"case": case_id, "confidence": confidence, "doubtful": confidence < 0.6, "note": ""}
    review.write_case(directory / f"{case_id}.js", summary, scans, scans.grid.from_file_order(label_map), task)
    review.write_page(directory / "review.html")


def write_phantom(directory, affine=None, **options):
    """Write a case with a 20 mm cube right of, anterior to and superior to its center, and a smaller cube opposite."""
    affine = np.diag([2.0, 2, 4, 1]) if affine is None else affine
    shape = np.rint(80 / nib.affines.voxel_sizes(affine)).astype(int)
    positions = apply_affine(affine, np.indices(shape).T - (shape - 1) / 2).transpose(2, 1, 0, 3)
    kidney, cyst = (abs(positions - center).max(axis=-1) < radius for center, radius in ((18, 10), (-20, 4)))
    noise = np.random.default_rng(0).uniform(10, 12, shape)
    write_case(directory, [noise + 100 * kidney, noise + 100 * ~kidney], np.uint8(kidney + 2 * cyst), affine, **options)


def open_page(browser, directory):
    browser.get((directory / "review.html").as_uri())
    wait_for_case(browser)
    return browser.find_elements("tag name", "canvas")


def wait_for_case(browser):
    WebDriverWait(browser, 30, 0.02).until(lambda _: browser.find_element("tag name", "main").is_displayed())


def get_texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent)"
    return browser.execute_script(script, selector)


def find_pixels(browser, canvas, color):
    """Return the (x, y) of the pixels of `color`, relative to the center of `canvas`. y points down."""
    return np.array(browser.execute_script(FIND_PIXELS, canvas, color))


def get_center(points):
    return (points.min(axis=0) + points.max(axis=0)) / 2


@pytest.mark.parametrize(
    "axes",
    [np.diag([2, 2, 4]), np.diag([-2, -2, 4]), [[0, 0, -4], [2, 0, 0], [0, -1, 0]]],
    ids=["RAS", "LPS", "AIL"],
)
def test_planes_have_radiological_orientation_and_true_aspect_ratio(browser, tmp_path, axes):
    write_phantom(tmp_path, from_matvec(np.array(axes, float)))
    canvases = open_page(browser, tmp_path)
    assert get_texts(browser, "figure b") == [*"RLAP", *"RLSI", *"APSI"]
    for canvas in canvases:
        contour = find_pixels(browser, canvas, KIDNEY_COLOR)
        assert contour.max() < 0  # at the left and top marks
        width, height = np.ptp(contour, axis=0)
        assert width == pytest.approx(height, abs=3)
        assert get_center(find_pixels(browser, canvas, WHITE)) == pytest.approx(get_center(contour), abs=2)


@pytest.mark.parametrize(
    ("affine", "sagittal_marks"), [(ROTATED, ["AS", "PI", "SP", "IA"]), (TILTED, [*"APSI"])], ids=["oblique", "tilted"]
)
def test_oblique_planes_have_combined_marks_and_are_not_distorted(browser, tmp_path, affine, sagittal_marks):
    write_phantom(tmp_path, affine)
    contour = find_pixels(browser, open_page(browser, tmp_path)[SAGITTAL], KIDNEY_COLOR)
    marks = get_texts(browser, "figure b")
    assert (marks[:4], marks[8:]) == (["R", "L", "AS", "PI"], sagittal_marks)
    assert np.corrcoef(contour.T)[0, 1] == pytest.approx(0, abs=0.1)  # a square; ignoring the shear gives 0.35


def test_wheel_keys_slider_click_and_legend_move_the_planes(browser, tmp_path):
    write_phantom(tmp_path)
    canvases = open_page(browser, tmp_path)

    def get_indices():
        return np.array([int(text.split()[0]) for text in get_texts(browser, "output")])

    start = get_indices()
    ActionChains(browser).scroll_from_origin(ScrollOrigin.from_element(canvases[CORONAL]), 0, 100).perform()
    WebDriverWait(browser, 5, 0.02).until(lambda _: (get_indices() - start).tolist() == [0, -1, 0])
    ActionChains(browser).send_keys(Keys.UP * 3).perform()
    assert (get_indices() - start).tolist() == [0, 2, 0]
    browser.find_elements("css selector", "figure input")[AXIAL].send_keys(Keys.HOME)
    assert get_indices()[AXIAL] == 1
    assert not find_pixels(browser, canvases[AXIAL], KIDNEY_COLOR).size

    x, y = get_center(find_pixels(browser, canvases[CORONAL], KIDNEY_COLOR)).round()
    ActionChains(browser, 0).move_to_element_with_offset(canvases[CORONAL], x, y).click().perform()
    assert get_indices()[AXIAL] == 15  # 18 mm above the center of 20 slices of 4 mm
    assert get_texts(browser, "samp")[CORONAL] == "right kidney"

    assert not find_pixels(browser, canvases[AXIAL], CYST_COLOR).size
    browser.find_elements("css selector", "#legend button")[1].click()
    assert all(find_pixels(browser, canvas, CYST_COLOR).size for canvas in canvases)


def test_contours_and_channels_can_be_switched(browser, tmp_path):
    write_phantom(tmp_path)
    canvas = open_page(browser, tmp_path)[AXIAL]
    for is_visible in (False, True):
        ActionChains(browser).send_keys("c").perform()
        assert bool(find_pixels(browser, canvas, KIDNEY_COLOR).size) == is_visible
    browser.find_element("css selector", "li input").click()
    assert not find_pixels(browser, canvas, KIDNEY_COLOR).size
    bright_count = len(find_pixels(browser, canvas, WHITE))
    Select(browser.find_element("id", "windows")).select_by_index(1)
    assert len(find_pixels(browser, canvas, WHITE)) > 10 * bright_count


def test_cases_are_sorted_loaded_on_demand_and_shown_as_text(browser, tmp_path):
    odd_id = "<b>a#1 %20?ü"
    for case_id, confidence in (("sure", 0.9), (odd_id, 0.2), ("deleted", 0.95)):
        write_phantom(tmp_path, case_id=case_id, confidence=confidence)
    (tmp_path / "deleted.js").unlink()
    browser.get_log("browser")
    open_page(browser, tmp_path)
    assert get_texts(browser, "#cases option") == [f"0.20  {odd_id}", "0.90  sure", "0.95  deleted"]
    assert get_texts(browser, "h1, #message") == [odd_id, "Low confidence."]
    assert get_texts(browser, "li, #absent") == ["right kidney8.0 mL", f"{MARKUP}0.51 mL", "Not predicted: absent"]
    ActionChains(browser).send_keys("n").perform()
    wait_for_case(browser)
    assert get_texts(browser, "h1, #message") == ["sure", ""]
    assert not browser.find_elements("css selector", "img, h1 b")
    assert not browser.get_log("browser")  # it would have any violation of the content security policy

    ActionChains(browser).send_keys("n").perform()
    WebDriverWait(browser, 5, 0.02).until(lambda _: "deleted.js is missing" in get_texts(browser, "#message")[0])
    assert not browser.find_element("tag name", "main").is_displayed()


def test_large_ct_is_subsampled_but_keeps_exact_volumes(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(review, "MAX_VOXEL_COUNT", 20**3)
    channel = Channel(name="CT", normalisation="ct", window=IntensityWindow(low=-100, high=200, mean=0, deviation=1))
    label_map = np.broadcast_to(np.arange(1, 118, dtype=np.uint8), (40, 40, 117))
    image = np.random.default_rng(0).normal(40, 20, label_map.shape) - 1040 * (np.arange(40) < 10)[:, None]
    write_case(tmp_path, [image], label_map, np.eye(4), build_task([channel], [f"organ {n}" for n in range(117)]))
    assert (tmp_path / "case.js").stat().st_size < 30_000
    open_page(browser, tmp_path)
    assert get_texts(browser, "li span") == ["1.6 mL"] * 117
    assert get_texts(browser, "#resolution") == ["Subsampled to 3 x 3 x 3 mm for display."]
    assert get_texts(browser, "#windows option")[:2] == ["CT, soft tissue", "CT, lung"]


def test_legend_merges_labels_that_the_model_cannot_distinguish(browser, tmp_path):
    regions = [Region(name="whole", labels=("right kidney", "cyst"))]
    task = build_task([Channel(name="t2")], ["right kidney", "cyst"], regions)
    image = np.random.default_rng(0).uniform(1, 2, (10, 10, 10))
    write_case(tmp_path, [image], np.ones(image.shape, np.uint8), np.eye(4), task)
    open_page(browser, tmp_path)
    assert get_texts(browser, "#regions, li, #absent") == ["whole: 1.0 mL", "right kidney or cyst1.0 mL", ""]
