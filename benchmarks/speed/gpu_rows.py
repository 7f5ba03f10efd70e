"""The comparisons on a GPU."""

import shutil
from collections.abc import Iterator
from typing import Any

from benchmarks.speed.cpu_rows import compare_predict
from benchmarks.speed.runner import Row, Runner
from benchmarks.speed.workspace import link_decathlon_cases, list_decathlon_labels

FEDSEG_SCRIPT = "fedseg_side_gpu"
PEER_SCRIPT = "peer_side_gpu"
ROUND_COUNT = 8


def _measure_step(runner: Runner, preset: str, overrides: dict[str, Any]) -> Any:
    settings = {"data.definition": "none", "data.labels": "fets"} | overrides
    return runner.call_fedseg("measure_step", preset, str(runner.data.absolute()), settings, script=FEDSEG_SCRIPT)


def compare_gpu(runner: Runner) -> Iterator[Row]:
    """Time a step of the full-size network, and the rounds of a run through Flower on the small data."""
    default = _measure_step(runner, "fets-centralized", {})
    plain = _measure_step(runner, "fets-centralized", {"runtime.compile": False})
    yield Row("A full-size nnUnetFormer step, GPU", "the limit", [0.07], default["seconds"], 1)
    yield Row("The same step", "without compiling", plain["seconds"], default["seconds"], 1)
    yield Row("Its peak memory", "the limit", [24], default["gib"], 1, "GiB")
    if runner.small_data:
        shutil.rmtree(runner.output_directory, ignore_errors=True)
        overrides = {"runtime.compile": True, "training.rounds": ROUND_COUNT}
        run = runner.call_fedseg("measure_rounds", str(runner.small_data), overrides, script=FEDSEG_SCRIPT)
        yield Row("The GPU's idle time in a Flower run", "the limit", [10], [100 - run["utilization"][0]], 1, "%")
        yield Row("That run, per step", "a step alone", default["seconds"], run["seconds"], 0.9)


def compare_gpu_peers(runner: Runner) -> Iterator[Row]:
    assert runner.nnunet_model
    peer_result = runner.call_peer("measure_network_a", script=PEER_SCRIPT)
    fedseg_result = _measure_step(runner, "networks/a-nnunet", {"augmentation.elastic": 0.0})
    yield from _build_step_rows("A step of network A, GPU", peer_result, fedseg_result)


def compare_gpu_auto(runner: Runner) -> Iterator[Row]:
    """Time each tool's own plan for the Decathlon task, at nnU-Net's batch size."""
    if runner.task_data:
        labels = list_decathlon_labels(runner.task_data)
        link_decathlon_cases(runner.task_data, labels, runner.workspace / "raw/Dataset002_Task")
        peer_result = runner.call_peer("measure_default_plan", script=PEER_SCRIPT)
        overrides = {"training.batch": peer_result["batch_size"]}
        fedseg_result = runner.call_fedseg(
            "measure_step", "auto", str(runner.task_data), overrides, script=FEDSEG_SCRIPT
        )
        yield from _build_step_rows(f"A step of `auto` on {runner.task_data.name}, GPU", peer_result, fedseg_result)


def compare_gpu_prediction(runner: Runner) -> Iterator[Row]:
    yield from compare_predict(runner, "cuda")


def _build_step_rows(title: str, peer_result: Any, fedseg_result: Any) -> Iterator[Row]:
    yield Row(title, "nnU-Net", peer_result["seconds"], fedseg_result["seconds"], 2)
    yield Row("The same step", "nnU-Net without its loaders", peer_result["ready_seconds"], fedseg_result["seconds"], 1)


ROWS = (compare_gpu, compare_gpu_peers, compare_gpu_auto, compare_gpu_prediction)
