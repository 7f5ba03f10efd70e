from tests.minimal import finished_run  # noqa: F401
