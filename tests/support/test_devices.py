from types import SimpleNamespace

import pytest
import torch

from fedseg import FedsegError
from fedseg.support.devices import DeviceConfig, autotune_convolutions, list_gpu_ids, list_usable_gpus

# Name, compute capability and GiB.
A100 = ("A100", (8, 0), 80)
V100 = ("V100", (7, 0), 32)
RTX_4090 = ("RTX 4090", (8, 9), 24)
OLD_ADAPTER = ("Quadro P400", (6, 1), 2)
NEW_ADAPTER = ("T400", (7, 5), 4)


@pytest.fixture
def install_gpus(monkeypatch):
    def patch_cuda(*gpus):
        selected = [0]
        functions = {
            "is_available": lambda: True,
            "device_count": lambda: len(gpus),
            "get_arch_list": lambda: ["sm_75", "sm_90a", "compute_120"],
            "get_device_name": lambda index: gpus[index][0],
            "get_device_capability": lambda index: gpus[index][1],
            "get_device_properties": lambda index: SimpleNamespace(total_memory=gpus[index][2] * 2**30),
            "current_device": lambda: selected[-1],
            "set_device": selected.append,
        }
        for name, function in functions.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return patch_cuda


def test_gpu_without_kernels_is_rejected_by_name(install_gpus):
    install_gpus(V100)
    assert list_usable_gpus("auto") == []
    with pytest.raises(FedsegError, match="as old as the V100"):
        list_usable_gpus("cuda")


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ((OLD_ADAPTER, A100), [1]),
        ((A100, OLD_ADAPTER, A100), [0, 2]),
        ((NEW_ADAPTER, A100), [1]),
        ((NEW_ADAPTER,), [0]),
        ((RTX_4090, A100), [0, 1]),
    ],
)
def test_display_adapter_is_skipped_and_other_gpus_are_used(install_gpus, gpus, expected):
    install_gpus(*gpus)
    assert list_usable_gpus("cuda") == expected
    assert DeviceConfig.select("auto", "float32").device == torch.device("cuda", expected[0])


def test_gpu_ids_follow_cuda_visible_devices(install_gpus, monkeypatch):
    install_gpus(A100, OLD_ADAPTER, A100)
    assert list_gpu_ids("auto") == ["0", "2"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3, GPU-8f2c")
    assert list_gpu_ids("auto") == ["5", "GPU-8f2c"]


def test_autotuning_does_not_outlast_training():
    with autotune_convolutions():
        assert torch.backends.cudnn.benchmark
    assert not torch.backends.cudnn.benchmark
