"""The ServerApp that `flwr run` starts. Its run config is in pyproject.toml."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedseg.cli.console import print_message, print_table, show_progress
from fedseg.commands.report import build_summary_tables
from fedseg.commands.run import run_on_local_data
from fedseg.config import load_experiment
from fedseg.errors import FedsegError
from fedseg.federation.context import RunContext
from fedseg.federation.store import TensorStore
from fedseg.federation.transport import Transport
from fedseg.flower.simulation import EngineJob, relay_worker_log
from fedseg.flower.simulation.grid import GridTransport
from fedseg.runs.directory import RunDirectory
from fedseg.runs.resources import open_file_store
from fedseg.support.devices import list_gpu_ids
from fedseg.tasks.brats.synthetic import write_cohort

app = ServerApp()

# Flower reserves two cores per worker by default.
_LAUNCHER_SETTINGS = ["runtime.engine=flower", "runtime.threads=2"]


@app.main()
def main(grid: Grid, flower_context: Context) -> None:
    @contextmanager
    def open_engine(run_directory: RunDirectory, context: RunContext) -> Iterator[tuple[TensorStore, Transport]]:
        with open_file_store(run_directory, context) as store:
            job = EngineJob.from_context(context, store)
            job.gpu_ids = list_gpu_ids(context.experiment.runtime.device)[: job.workers]
            job.max_concurrent_requests = job.workers if job.gpu_ids else None
            with relay_worker_log(job.store_directory):
                yield store, GridTransport(grid, job)

    config = flower_context.run_config
    experiment = load_experiment(str(config["experiment"]), [*_LAUNCHER_SETTINGS, *shlex.split(str(config["set"]))])
    out = _parse_path(flower_context, "out") or Path.home() / "fedseg-runs" / str(flower_context.run_id)
    with show_progress(debug=False):
        data = _parse_path(flower_context, "data") or write_cohort(out.parent / "synthetic-data")
        run_directory = run_on_local_data(experiment, data, out, open_engine)
    for table, cohort in build_summary_tables([run_directory.path]):
        print_table(table, cohort)
    print_message(f"Report: {run_directory.report}")


def _parse_path(flower_context: Context, key: str) -> Path | None:
    """Return the absolute path under `key` of the run config, or None if it is empty."""
    text = str(flower_context.run_config[key])
    if text and not Path(text).expanduser().is_absolute():
        raise FedsegError(f"--run-config {key} must be an absolute path, got '{text}'. The ServerApp runs elsewhere.")
    return Path(text).expanduser() if text else None
