from tests.minimal import cohort, experiment_file  # noqa: F401
