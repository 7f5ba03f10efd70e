"""Log per-round metrics to TensorBoard, if it is installed, and to MLflow, if a tracking URI is set."""

import os
import re
import time
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from fedseg.config import Experiment, flatten_config
from fedseg.errors import FedsegError
from fedseg.federation.state import RoundMetrics
from fedseg.runs.directory import RunDirectory
from fedseg.support.files import write_text
from fedseg.support.logging import log


class MetricsLogger:
    """Sends each round's losses, Dice scores and algorithm scalars to every available backend."""

    def __init__(self, run_directory: RunDirectory, experiment: Experiment) -> None:
        self._writers: list[_TensorBoardWriter | _MLflowWriter] = []
        if find_spec("tensorboard"):
            self._writers.append(_TensorBoardWriter(run_directory))
        if experiment.runtime.mlflow and not find_spec("mlflow"):
            raise FedsegError("runtime.mlflow is set, but MLflow is not installed. Run: pip install 'fedseg[mlflow]'")
        tracking_uri = experiment.runtime.mlflow or os.environ.get("MLFLOW_TRACKING_URI")
        if tracking_uri and find_spec("mlflow"):
            self._writers.append(_MLflowWriter(run_directory, experiment, tracking_uri))

    def log_round(self, metrics: RoundMetrics) -> None:
        scalars = {} if metrics.loss is None else {"loss/all": metrics.loss}
        scalars |= {f"loss/{client}": loss for client, loss in metrics.client_loss.items()}
        scalars |= {f"algorithm/{name}": value for name, value in metrics.scalars.items()}
        if metrics.dice is not None:
            scalars["dice/all"] = metrics.dice
            scalars |= {f"dice/{client}": dice for client, dice in metrics.client_dice.items()}
        for writer in self._writers:
            writer.write_scalars(scalars, metrics.round)


class _TensorBoardWriter:
    """Appends events synchronously. TensorBoard's writers use a queue, which loses events if the run is killed."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self._path = run_directory.path / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"

    def write_scalars(self, scalars: dict[str, float], round_number: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), step=round_number)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as stream:
            RecordWriter(stream).write(event.SerializeToString())


class _MLflowWriter:
    """Logs to an MLflow tracking server. After the first failure it warns and stops, and training continues."""

    def __init__(self, run_directory: RunDirectory, experiment: Experiment, tracking_uri: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        self._run_path = run_directory.path
        self._experiment = experiment
        self._tracking_uri = tracking_uri
        self._has_failed = False

    def write_scalars(self, scalars: dict[str, float], round_number: int) -> None:
        if self._has_failed:
            return
        try:
            from mlflow.entities import Metric

            now_ms = int(1000 * time.time())
            # MLflow rejects most punctuation in a metric name.
            metrics = [
                Metric(re.sub(r"[^\w/ -]", "_", name), value, now_ms, round_number) for name, value in scalars.items()
            ]
            self._client.log_batch(self._run_id, metrics)
            if round_number == self._experiment.training.rounds:
                self._client.set_terminated(self._run_id)
        except Exception as error:
            self._has_failed = True
            log.warning("Logging to MLflow failed, so training continues without it: %s", error)

    @cached_property
    def _client(self) -> Any:
        from mlflow import MlflowClient

        return MlflowClient(self._tracking_uri)

    @cached_property
    def _run_id(self) -> str:
        """The MLflow run ID. It is stored in the run directory, so a resumed run logs to the same MLflow run."""
        from mlflow.entities import Param

        path = self._run_path / "mlflow-run.txt"
        if not path.exists():
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "fedseg")
            existing = self._client.get_experiment_by_name(name)
            experiment_id = existing.experiment_id if existing else self._client.create_experiment(name)
            run = self._client.create_run(experiment_id, run_name=self._experiment.name or self._run_path.name)
            # [data] may contain case IDs, and [runtime] the server's password.
            settings = self._experiment.model_dump(mode="json", exclude={"data", "runtime"}, exclude_none=True)
            params = [Param(key, str(value)) for key, value in flatten_config(settings).items()]
            self._client.log_batch(run.info.run_id, params=params)
            write_text(path, run.info.run_id)
        return path.read_text()
