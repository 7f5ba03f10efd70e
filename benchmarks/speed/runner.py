"""Runs fedseg and a peer in separate processes, one after the other, for a row of the comparison table."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.speed.timing import RESULT_PREFIX
from benchmarks.speed.workspace import DATASET, prepare_workspace

ROOT = Path(__file__).parents[2]
FEDSEG = Path(sys.executable).with_name("fedseg")
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"), "1"
)


class Row(NamedTuple):
    title: str
    peer: str
    peer_values: list[float]
    fedseg_values: list[float]
    target: float
    """The minimum ratio of the peer's mean to fedseg's."""
    unit: str = "s"


@dataclass(frozen=True)
class Runner:
    data: Path
    small_data: Path | None
    peers: Path
    workspace: Path
    task_data: Path | None = None

    @cached_property
    def case_count(self) -> int:
        return prepare_workspace(self.data, self.workspace)

    @cached_property
    def nnunet_model(self) -> Path:
        assert self.case_count
        directory = self.workspace / "results" / DATASET / "nnUNetTrainer__nnUNetPlans__3d_fullres"
        if not (directory / "plans.json").exists():
            peer_count, fedseg_count = self.call_peer("create_model"), self.call_fedseg("create_model")
            # nnU-Net's also has the heads of deep supervision, unused here, and biases in its upsampling.
            assert abs(peer_count / fedseg_count - 1) < 1e-3, "the two networks differ in parameter count"
        return directory

    def call_fedseg(
        self, function_name: str, *arguments: object, one_thread: bool = False, script: str = "fedseg_side"
    ) -> Any:
        return self._call_script(sys.executable, script, function_name, arguments, one_thread)

    def call_peer(
        self, function_name: str, *arguments: object, one_thread: bool = False, script: str = "peer_side"
    ) -> Any:
        return self._call_script(self.peers / "bin/python", script, function_name, arguments, one_thread)

    def call_both(self, function_name: str, *arguments: object, one_thread: bool = False) -> tuple[Any, Any]:
        """Return the peer's result of `function_name`, then fedseg's."""
        peer_result = self.call_peer(function_name, *arguments, one_thread=one_thread)
        return peer_result, self.call_fedseg(function_name, *arguments, one_thread=one_thread)

    def _call_script(
        self, python: str | Path, script: str, function_name: str, arguments: tuple[object, ...], one_thread: bool
    ) -> Any:
        assert self.case_count
        command = [
            python,
            "-m",
            f"benchmarks.speed.{script}",
            function_name,
            self.workspace,
            *map(json.dumps, arguments),
        ]
        return parse_result(self.run_command(*command, environment=ONE_THREAD if one_thread else {}))

    def run_command(self, *command: object, environment: Mapping[str, str] = {}) -> str:
        directories = {f"nnUNet_{name}": str(self.workspace / name) for name in ("raw", "preprocessed", "results")}
        # On a CPU, loader processes would only take cores from the network.
        base_environment = (
            os.environ | directories | {"nnUNet_n_proc_DA": "0", "XDG_CACHE_HOME": str(self.workspace / "runs-cache")}
        )
        arguments = list(map(str, command))
        process = subprocess.run(
            arguments, cwd=ROOT, env={**base_environment, **environment}, capture_output=True, text=True
        )
        if process.returncode:
            sys.exit(f"{' '.join(arguments)} failed:\n{process.stdout[-2000:]}{process.stderr[-4000:]}")
        return process.stdout

    def time_command(self, *command: object, repeat_count: int = 1) -> list[float]:
        """Return the wall-clock seconds of each repeat of `command`, which starts without `output_directory`."""
        seconds = []
        for _ in range(repeat_count):
            shutil.rmtree(self.output_directory, ignore_errors=True)
            start_time = time.perf_counter()
            self.run_command(*command)
            seconds.append(time.perf_counter() - start_time)
        return seconds

    @property
    def output_directory(self) -> Path:
        return self.workspace / "out"


def parse_result(output: str) -> Any:
    return json.loads(output.rpartition(RESULT_PREFIX)[2].splitlines()[0])
