from tests.minimal import cohort, experiment_file, finished_run  # noqa: F401
