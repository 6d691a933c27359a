import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from fp8plan.trace.autocast import redirect_autocast_to_cpu
from fp8plan.trace.inputs import to_inputs
from fp8plan.trace.recorder import trace_forward

TIMEOUT_SECONDS = 30


def is_cpu_autocast_enabled_in_cuda_region():
    """Return `False` if a disabled CUDA region, created here, is redirected to the CPU."""
    with torch.autocast("cpu"), torch.autocast("cuda", enabled=False):
        return torch.is_autocast_enabled("cpu")


def get_autocast_methods():
    return {name: vars(torch.autocast)[name] for name in ("__init__", "__enter__", "__exit__")}


def test_redirect_applies_cuda_region_to_cpu():
    with redirect_autocast_to_cpu():
        with torch.autocast("cuda", torch.bfloat16):
            assert torch.is_autocast_enabled("cpu")
            assert not torch.is_autocast_enabled("cuda")
        assert not torch.is_autocast_enabled("cpu")


def test_redirect_applies_to_existing_region_without_modifying_it():
    region = torch.autocast("cuda", enabled=False)
    expected_attributes = dict(vars(region))
    with torch.autocast("cpu"), redirect_autocast_to_cpu():
        with region, region:
            assert not torch.is_autocast_enabled("cpu")
            assert vars(region) == expected_attributes
        assert torch.is_autocast_enabled("cpu")


def test_trace_forward_redirects_only_tracing_thread():
    observed = {}

    class Probe(nn.Module):
        def forward(self, x):
            observed["tracing thread"] = is_cpu_autocast_enabled_in_cuda_region()
            with ThreadPoolExecutor(1) as executor:
                observed["other thread"] = executor.submit(is_cpu_autocast_enabled_in_cuda_region).result()
            return x

    trace_forward(Probe(), to_inputs(torch.ones(1)))
    assert observed == {"tracing thread": False, "other thread": True}


def test_redirect_outlasts_overlapping_redirect_of_other_thread():
    original_methods = get_autocast_methods()
    worker_entered = threading.Event()
    main_exited = threading.Event()

    def run_worker():
        with redirect_autocast_to_cpu():
            worker_entered.set()
            assert main_exited.wait(TIMEOUT_SECONDS)
            return is_cpu_autocast_enabled_in_cuda_region()

    with ThreadPoolExecutor(1) as executor:
        with redirect_autocast_to_cpu():
            worker_result = executor.submit(run_worker)
            assert worker_entered.wait(TIMEOUT_SECONDS)
        assert is_cpu_autocast_enabled_in_cuda_region()
        main_exited.set()
        assert not worker_result.result()
    assert get_autocast_methods() == original_methods


def test_redirect_restores_autocast_after_exception():
    original_methods = get_autocast_methods()
    with pytest.raises(ZeroDivisionError), redirect_autocast_to_cpu(), torch.autocast("cuda", torch.bfloat16):
        raise ZeroDivisionError
    assert get_autocast_methods() == original_methods
    assert not torch.is_autocast_enabled("cpu")
