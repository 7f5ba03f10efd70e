"""fedseg's local training loop, outside a run."""

from collections.abc import Callable, Sequence

from fedseg.config import Experiment
from fedseg.data.cache import CachedCase
from fedseg.federation.context import build_model_metadata
from fedseg.support.devices import DeviceConfig
from fedseg.tasks.brats.task import GLIOMA
from fedseg.training.trainer import LocalTraining, TrainingWorker


def build_local_training(
    experiment: Experiment, cases: Sequence[CachedCase], step_count: int, after_step: Callable[[], None] = lambda: None
) -> LocalTraining:
    device_config = DeviceConfig.select(
        experiment.runtime.device, experiment.runtime.precision, experiment.network.is_wide
    )
    worker = TrainingWorker.build(
        build_model_metadata(experiment, GLIOMA), experiment, device_config, cases, step_count
    )
    return worker.create_local_training(cases, step_count, after_step=after_step)
