import pytest

from tests.deployment.fake_connection import FakeConnection
from tests.minimal import cohort, experiment_file, finished_run  # noqa: F401


@pytest.fixture
def connection(writable_cohort, tmp_path, without_reports):
    return FakeConnection(tmp_path / "federation", writable_cohort)
