import faulthandler
import gc
import math
import random
import signal
import sys
from collections import defaultdict

import pytest
import torch

from support import kernel_audit
from support.targets import NEEDS_GPU, Target
from tritongrad.targets import triton_checks

_COMPILED = "cpu", "triton"
_QUICK_SHARE = 1 / 12


def pytest_addoption(parser):
    parser.addoption("--half", type=int, help="run the even or the odd of the slow tier's cases")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(config, items):
    """Building kernels takes most of the time. So of a test's cases in C and on Triton, all but a
    few are slow."""
    tables, left_out = defaultdict(list), set()
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("target") in _COMPILED:
            tables[item.function].append(item)
    for function, cases in tables.items():
        share = 0 if cases[0].get_closest_marker("slow_kernels") else _QUICK_SHARE
        slow = random.Random(function.__name__).sample(cases, math.floor(len(cases) * (1 - share)))
        for item in slow:
            item.add_marker("slow")
        if (half := config.getoption("half")) is not None:
            left_out.update(slow[(half + len(function.__name__)) % 2 :: 2])
    config.hook.pytest_deselected(items=[*left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # or else each full collection goes through all of torch's objects


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITONGRAD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        torch.set_num_threads(1)  # the tests run in parallel
        yield


_CHECK_KERNEL = triton_checks.check


@pytest.fixture(autouse=True, scope="session")
def unchecked_kernels():
    """Without a GPU, a named architecture does not have its kernels compiled as they are planned.
    Most tests only look at the plan, and the PTX executor compiles in a way of its own."""
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.setattr(triton_checks, "check", lambda *args: None)
        yield


@pytest.fixture
def checked_kernels(monkeypatch):
    """Kernels are compiled and checked as they are planned, as they are for users."""
    monkeypatch.setattr(triton_checks, "check", _CHECK_KERNEL)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1234)  # the oracle draws its cotangents from small seeds


@pytest.fixture(autouse=True)
def validated_distributions():
    """The first `torch.compile` of a process turns this off for good."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture
def interruptible():
    """A background job inherits SIGINT as ignored. And a loop that misses it must not hang."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.dump_traceback_later(600, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def audit():
    """Every kernel that the test launches is compiled for sm_90, and its PTX is executed."""
    with kernel_audit.watch() as audit:
        yield audit


@pytest.fixture(params=["reference", "cpu", "triton", pytest.param("cuda", marks=NEEDS_GPU)])
def target(request):
    """Runs a test on each target. On "cuda", the tensors that it makes are on the GPU."""
    match request.param:
        case "reference" | "cpu":
            yield Target(request.param)
        case "triton":
            request.getfixturevalue("audit")
            yield Target("triton")
        case "cuda":
            with torch.device("cuda"):
                yield Target("triton")
