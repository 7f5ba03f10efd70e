"""Query the GPUs through NVIDIA's management library (NVML), which unlike CUDA needs no context on each GPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pynvml
import torch

from fedseg.support.devices import DeviceChoice, list_usable_gpus

_SAMPLE_INTERVAL_SECONDS = 0.1


def read_free_gpu_bytes(choice: DeviceChoice) -> int:
    """Return the minimum free memory among the usable GPUs, or 0 if one of them is in exclusive compute mode."""
    try:
        pynvml.nvmlInit()
        uuids = [torch.cuda.get_device_properties(index).uuid for index in list_usable_gpus(choice)]
        handles = [pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}") for uuid in uuids]
        if any(pynvml.nvmlDeviceGetComputeMode(handle) != pynvml.NVML_COMPUTEMODE_DEFAULT for handle in handles):
            return 0
        return min((pynvml.nvmlDeviceGetMemoryInfo(handle).free for handle in handles), default=0)
    except pynvml.NVMLError:  # as for a MIG instance
        return 0


@contextmanager
def sample_gpu_utilization(device: torch.device) -> Iterator[list[int]]:
    """Yield a list that receives the utilization of `device`: the percentage of time in which a kernel ran."""
    samples: list[int] = []
    stopped = threading.Event()

    def collect_samples() -> None:
        with suppress(pynvml.NVMLError):  # a MIG instance has no such counter
            while not stopped.wait(_SAMPLE_INTERVAL_SECONDS):
                samples.append(torch.cuda.utilization(device))

    thread = threading.Thread(target=collect_samples)
    thread.start()
    try:
        yield samples
    finally:
        stopped.set()
        thread.join()
