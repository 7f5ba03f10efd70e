import gc
import os
import subprocess
import sys
import threading

import pytest

from fedseg.support import cpu_tuning
from fedseg.support.devices import DeviceConfig
from tests.helpers import wait_until

# torch is imported first, as a Python caller may do. A sleeping process uses CPU time only by spin-waiting.
SCRIPT = """
import os, statistics, subprocess, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch
from fedseg.support import cpu_tuning

torch.set_num_threads(2)
values = torch.rand(200_000)
expected_sum = values.sum()

def measure_spin_seconds():
    samples = []
    for _ in range(5):
        assert values.sum() == expected_sum
        started = time.process_time()
        time.sleep(0.03)
        samples.append(time.process_time() - started)
    return statistics.median(samples)

def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline

threshold = measure_spin_seconds() / 4
cpu_tuning._THROTTLE_SECONDS = 1
tuning = cpu_tuning.tune_cpu_process()
tuning.__enter__()
busy_loop = "import os; parent = os.getppid()\\nwhile os.getppid() == parent != 1: pass"
competitors = [subprocess.Popen([sys.executable, "-c", busy_loop]) for _ in range(2)]
try:
    wait_until(lambda: [values.sum() for _ in range(20)] and measure_spin_seconds() < threshold)
finally:
    for competitor in competitors:
        competitor.kill()
cpu_tuning._MIN_CONTENDED_FRACTION = float("inf")  # other tests may still compete
wait_until(lambda: measure_spin_seconds() > threshold)
tuning.__exit__(None, None, None)
"""


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="libgomp never spins on one core")
def test_spin_waiting_stops_under_contention_and_resumes_afterwards():
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True)


def test_tuning_ends_with_the_last_device_config(monkeypatch):
    thresholds = []
    monkeypatch.setattr(cpu_tuning, "_set_trim_threshold", thresholds.append)
    # Isolate the test from the device configs that other tests' fixtures still reference.
    monkeypatch.setattr(cpu_tuning, "_context_count", 0)
    monkeypatch.setattr(cpu_tuning, "_monitor_stopped", threading.Event())
    gc.disable()  # a collection would finalize some of those
    try:
        previous_threads = set(threading.enumerate())
        first, second = DeviceConfig.select("cpu"), DeviceConfig.select("cpu")
        (monitor,) = (thread for thread in set(threading.enumerate()) - previous_threads if "openmp" in thread.name)
        del first
        assert thresholds == [2**29]
        del second
        assert thresholds == [2**29, 2**26]
        wait_until(lambda: not monitor.is_alive(), seconds=30)
    finally:
        monkeypatch.undo()
        gc.enable()
