"""A script: prints, as JSON, what importing tritongrad and each kind of capture change globally.

It compares every attribute of the loaded modules of torch and the standard library, of their
classes and of their functions, and the settings that native code keeps.
"""

import contextlib
import decimal
import gc
import importlib
import json
import logging
import os
import pickle
import random
import signal
import sys
import threading
import types
import warnings

import numpy as np
import torch
import torch._dynamo  # patches torch by itself, and any optimizer of torch's imports it
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint


def settings():
    monitoring = getattr(sys, "monitoring", None)
    loggers = [x for x in logging.root.manager.loggerDict.values() if type(x) is logging.Logger]
    found = {
        "trace functions": (sys.gettrace(), sys.getprofile()),
        "threads' trace functions": (threading.gettrace(), threading.getprofile()),
        "monitoring": monitoring
        and [(monitoring.get_tool(i), monitoring.get_events(i)) for i in range(6)],
        "limits": (sys.getrecursionlimit(), sys.getswitchinterval(), sys.get_int_max_str_digits()),
        "stack size": threading.stack_size(),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), [*gc.callbacks]),
        "warning filters": [*warnings.filters],
        "environment": (dict(os.environ), os.getcwd()),
        "import system": ([*sys.path], [*sys.meta_path], [*sys.path_hooks]),
        "signals": [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)],
        "threads": threading.enumerate(),
        "Python's generator": random.getstate(),
        "NumPy": (pickle.dumps(np.random.get_state()), np.geterr(), np.get_printoptions()),
        "decimal": repr(decimal.getcontext()),
        "torch's generator": torch.get_rng_state().tolist(),
        "defaults": (
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.get_num_threads(),
        ),
        "autograd": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "anomalies": (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        "saved tensor hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()),
        "libraries": (torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled),
        "algorithms": (
            torch.get_deterministic_debug_mode(),
            torch.backends.cuda.matmul.fp32_precision,
        ),
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "dispatch keys": str(torch._C._dispatch_tls_local_include_set()),
        "excluded dispatch keys": str(torch._C._dispatch_tls_local_exclude_set()),
        "TorchScript": torch._C._get_graph_executor_optimize(),
        "attention's kernels": torch._C._dispatch_dump("aten::scaled_dot_product_attention"),
    }
    return found | {
        f"logger {x.name}": (x.level, x.disabled, [*x.filters], [*x.handlers]) for x in loggers
    }


def attributes():
    """By the name of each module, class and function: a copy of its `__dict__`."""
    found = {}
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if type(module) is types.ModuleType and package in ("torch", *sys.stdlib_module_names):
            found[name] = dict(vars(module))
            for key, x in found[name].items():
                if issubclass(type(x), (type, types.FunctionType)) and x.__module__ == name:
                    found[f"{name}.{key}"] = dict(vars(x))
    found["the checkpoint inside its wrapper"] = dict(vars(checkpoint.__wrapped__))
    return found


def differences(before, after):
    (old_settings, old_attributes), (new_settings, new_attributes) = before, after
    found = [name for name, old in old_settings.items() if new_settings[name] != old]
    for owner, old in old_attributes.items():
        new = new_attributes.get(owner, {})
        for name in old.keys() | new.keys():
            is_import = name not in old and type(new[name]) is types.ModuleType
            is_count = owner.startswith("torch._subclasses") and type(old.get(name)) is int
            if old.get(name, old) is not new.get(name, old) and not (is_import or is_count):
                found.append(f"{owner}.{name}")
    return sorted(found)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g


def busy(xs):
    """It meets each of capture's patches, an opaque call, a random draw and an extern op."""
    h = xs[0]
    for x in xs:
        h = Round.apply(checkpoint(torch.tanh, h + x, use_reentrant=False))
    return torch.distributions.Normal(h, 1.0, validate_args=False).rsample().cummax(0).values


def failing(error):
    def fn(xs):
        y = busy(xs)
        random.seed(1), torch.manual_seed(1), torch.set_default_dtype(torch.float64)
        if error:
            raise error
        return y

    return fn


def capture(fn, error=None, **options):
    tritongrad = sys.modules["tritongrad"]
    with contextlib.suppress(*filter(None, [error])):
        tritongrad.explain(
            tritongrad.compile(fn, target="reference", fullgraph=True, **options), XS
        )
        assert not error, f"no {error.__name__} was raised"


def plant():
    torch.Tensor.planted = None
    warnings.simplefilter("ignore", BytesWarning, lineno=1)


XS = torch.ones(5, 3, requires_grad=True)
STEPS = {
    "import": lambda: importlib.import_module("tritongrad"),
    "capture": lambda: capture(busy),
    "symbolic sizes": lambda: capture(busy, dynamic=True),
    "refusal": lambda: capture(failing(None), RuntimeError),
    "error": lambda: capture(failing(KeyError()), KeyError),
    "Ctrl-C": lambda: capture(failing(KeyboardInterrupt()), KeyboardInterrupt),
    "planted": plant,
}

if __name__ == "__main__":
    # Torch sets these parts of itself up on first use, whoever uses them.
    torch.manual_seed(0)
    make_fx(lambda x: x.sin() * float(x.shape[0] / 2), tracing_mode="symbolic")(XS)
    changes, now = {}, (settings(), attributes())
    for step, run in STEPS.items():
        run()
        before, now = now, (settings(), attributes())
        changes[step] = differences(before, now)
    print(json.dumps(changes))
