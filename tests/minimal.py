"""Fixtures that halve the time of a run. A conftest.py imports them to override those of the same name."""

import pytest

import fedseg
from tests.helpers import MINIMAL, skip_reports


@pytest.fixture(scope="session")
def experiment_file():
    return MINIMAL


@pytest.fixture(scope="session")
def cohort(downsampled_cohort):
    return downsampled_cohort


@pytest.fixture(scope="session")
def finished_run(cohort, tmp_path_factory):
    with skip_reports():
        return fedseg.run(MINIMAL, cohort, tmp_path_factory.mktemp("runs") / "minimal")
