"""A report directory contains the latest report and the user's files."""

import re

import pytest

import fedseg
from tests.reporting.fixtures import make_case_rows, write_run

pytestmark = pytest.mark.usefixtures("stub_figures")


@pytest.fixture
def runs(tmp_path):
    return [write_run(tmp_path / name, make_case_rows([dice, dice])) for name, dice in {"a": 0.5, "b": 0.6}.items()]


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.glob("*/*")}


def test_stale_files_are_deleted_and_user_files_kept(runs, tmp_path, caplog):
    directory = fedseg.report(runs, tmp_path / "report").parent
    user_files = {
        "tables/notes.csv": b"mine",
        "figures/unseen-overlays.png": b"mine",
        "tables/validation-clients-b.tex": b"x",
    }
    for name, content in user_files.items():
        (directory / name).write_bytes(content)
    fedseg.report(runs[:1], directory)
    assert read_files(directory) == read_files(fedseg.report(runs[:1], tmp_path / "fresh").parent) | user_files
    assert "validation-clients-b.tex" in caplog.text


def test_edited_table_aborts_the_report_before_any_write(runs, tmp_path):
    page = fedseg.report(runs, tmp_path / "report")
    (page.parent / "tables/validation-methods.tex").write_text("my caption")
    before = read_files(page.parent)
    with pytest.raises(fedseg.FedsegError, match=r"edited.*validation-methods\.tex"):
        fedseg.report(runs[:1], page.parent)
    assert read_files(page.parent) == before
    assert "a and b" in page.read_text()


def test_files_without_a_manifest_are_never_overwritten(runs, tmp_path):
    directory = fedseg.report(runs, tmp_path / "report").parent
    (directory / ".exported.json").unlink()
    before = read_files(directory)
    with pytest.raises(fedseg.FedsegError, match="no earlier report recorded"):
        fedseg.report(runs[:1], directory)
    assert read_files(directory) == before


def test_page_opens_with_the_comparison_and_collapses_per_method_sections(runs, tmp_path):
    page = fedseg.report(runs, tmp_path / "report").read_text()
    assert re.findall(r" open>\s*<summary><h2>(.*?)<", page) == ["Validation cases", "Training"]
    assert re.findall("<h3>(.*?)<", page)[0] == "Scores on the validation cases"
    assert "<h2>b, by client" in page
