import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import MINIMAL, build_command, build_set_options, has_same_weights

KILL_COUNT = int(os.environ.get("FEDSEG_TEST_KILLS", "15"))


@pytest.fixture
def experiment_file():
    return MINIMAL


@pytest.fixture
def cohort(downsampled_cohort):
    return downsampled_cohort


def test_randomly_killed_run_matches_an_uninterrupted_run(train, cohort, tmp_path):
    settings = ("algorithm.name=scaffold", f"training.rounds={3 * KILL_COUNT}", "runtime.checkpoint_share=1.0")
    script = [
        sys.executable,
        Path(__file__).with_name("random_kills.py"),
        MINIMAL,
        cohort,
        tmp_path / "run",
        str(KILL_COUNT),
    ]
    statistics = json.loads(subprocess.run([*script, *settings], stdout=subprocess.PIPE, check=True).stdout)
    print(statistics)
    assert statistics["kills"] == KILL_COUNT
    assert statistics["kills_during_checkpoint"] >= KILL_COUNT // 3
    assert statistics["max_rounds_lost"] <= 1
    killed, reference = train("run", *settings), train("reference", *settings)
    assert has_same_weights(killed.model(), reference.model())
    assert [metrics.loss for metrics in killed.read_rounds()] == [metrics.loss for metrics in reference.read_rounds()]


# Mounts a 4 MB disk, fills it after the first round, frees it, and runs the command again.
FULL_DISK_SCRIPT = """
mount -t tmpfs -o size=4m tmpfs disk || exit 77
"$@" 2> first-errors &
until [ -s disk/run/metrics.jsonl ] || ! kill -0 $!; do sleep 0.05; done
while kill -0 $! 2> /dev/null; do cat /dev/zero >> disk/filler 2> /dev/null; done
wait $!; echo $? > first-status
rm disk/filler
"$@" && cp disk/run/model.safetensors .
"""


def test_run_resumes_after_a_full_disk(train, cohort, tmp_path):
    (tmp_path / "disk").mkdir()
    if subprocess.run("unshare --map-root-user --mount mount -t tmpfs tmpfs disk", shell=True, cwd=tmp_path).returncode:
        pytest.skip("needs a private mount namespace")
    run = build_command(
        "run",
        MINIMAL,
        "--data",
        cohort,
        "--out",
        "disk/run",
        *build_set_options("training.rounds=15", "runtime.checkpoint_share=1.0"),
    )
    subprocess.run(
        ["unshare", "--map-root-user", "--mount", "bash", "-c", FULL_DISK_SCRIPT, "--", *run], cwd=tmp_path, check=True
    )
    errors = (tmp_path / "first-errors").read_text()
    assert (tmp_path / "first-status").read_text() == "1\n"
    assert "No space left on device" in errors
    assert "Traceback" not in errors
    assert has_same_weights(tmp_path / "model.safetensors", train("reference", "training.rounds=15").model())
