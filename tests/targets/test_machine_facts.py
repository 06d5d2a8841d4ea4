"""Facts about hardware come from the device, and decide the generated code."""

import types

import pytest
import torch

from tritongrad.passes.lower.machine.cpu import Cpu
from tritongrad.passes.lower.machine.gpu import Gpu, GpuFacts

CUDA = torch.device("cuda", 0)
NVIDIA = {"major": 13, "minor": 0, "shared_memory_per_block_optin": 99}
AMD = {"gcnArchName": "gfx1100:x-", "shared_memory_per_block": 77}


def pretend(monkeypatch, hip=None, **properties):
    found = types.SimpleNamespace(**{"warp_size": 32, "multi_processor_count": 20} | properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)


@pytest.mark.parametrize(
    ("hip", "properties", "expected"),
    [
        (None, NVIDIA | {"regs_per_multiprocessor": 1234}, ("sm_130", 20, 99, 1234, 32)),
        ("7.0", AMD | {"warp_size": 64}, ("gfx1100", 20, 77, 131_072, 64)),
        ("6.0", {"gcnArchName": "gfx90a"}, ("gfx90a", 20, 65_536, 131_072, 32)),
    ],
)
def test_a_gpu_reports_its_own_facts(hip, properties, expected, monkeypatch):
    pretend(monkeypatch, hip, **properties)
    assert GpuFacts.of_device(CUDA) == GpuFacts(*expected)
    assert GpuFacts.of_device(torch.device("cpu")) == GpuFacts.named("sm_90")


@pytest.mark.parametrize(("multiprocessors", "block"), [(40, 2048), (108, 512), (132, 512)])
def test_the_number_of_multiprocessors_decides_the_grid(multiprocessors, block):
    gpu = Gpu(GpuFacts("sm_90", multiprocessors, 65_536, 65_536, 32))
    assert gpu.fused_grid({0: 2**16}, 1, sums_columns=False) == {0: (2**16, block)}


def test_a_named_gpu_has_the_size_of_a_real_one():
    assert [Gpu.named(x).parallelism for x in ("sm_75", "sm_90", "sm_999")] == [32, 128, 128]


def test_a_cpu_has_none_of_a_gpus_facts():
    for name in ("warp_size", "shared_bytes", "parallelism", "is_amd"):
        assert not hasattr(Cpu(), name) and not hasattr(Cpu().facts, name)
