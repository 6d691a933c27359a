"""Process-wide settings while calls or traces overlap in two threads, where the first to start is the first to end."""

import logging
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import fp8plan
from fp8plan.global_settings import ignore_thread_warnings
from fp8plan.kernels import execution_log
from fp8plan.kernels.attention import disable_cudnn_sdpa
from fp8plan.runtime.compat import dynamo
from fp8plan.runtime.modules import matmul_hooks

TIMEOUT_SECONDS = 60
INPUTS = torch.ones(4, 16)


class CallbackNet(nn.Module):
    def __init__(self, callback):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.callback = callback

    def forward(self, x):
        self.callback()
        return self.linear(x)


def run_overlapping(run_with_callback, observe):
    """Call `run_with_callback` in two threads. Return `observe()` from the second call, after the first ended."""
    first_entered = threading.Event()
    second_entered = threading.Event()
    observations = []

    def wait_for_second_call():
        first_entered.set()
        assert second_entered.wait(TIMEOUT_SECONDS)

    def observe_after_first_call():
        second_entered.set()
        first_call.result(TIMEOUT_SECONDS)
        observations.append(observe())

    with ThreadPoolExecutor(1) as executor:
        first_call = executor.submit(run_with_callback, wait_for_second_call)
        assert first_entered.wait(TIMEOUT_SECONDS)
        run_with_callback(observe_after_first_call)
    return observations[0]


def run_in_other_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result(TIMEOUT_SECONDS)


def make_context_runner(create_context):
    def run_in_context(callback):
        with create_context():
            callback()

    return run_in_context


def trace_with_callback(callback):
    fp8plan.analyze(CallbackNet(callback), example_inputs=INPUTS)


def get_stance():
    return eval_frame._stance.stance


def get_recompile_limit():
    return torch._dynamo.config.recompile_limit


def test_root_forward_restores_mha_fast_path_after_last_overlapping_call():
    def call_model(callback):
        model = fp8plan.compile(CallbackNet(lambda: None), "bf16", example_inputs=INPUTS)
        model.callback = callback
        model(INPUTS)

    assert not run_overlapping(call_model, torch.backends.mha.get_fastpath_enabled)
    assert torch.backends.mha.get_fastpath_enabled()


def test_disable_cudnn_sdpa_restores_backend_after_last_overlapping_call():
    assert not run_overlapping(make_context_runner(disable_cudnn_sdpa), torch.backends.cuda.cudnn_sdp_enabled)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_use_block_settings_restores_config_after_last_overlapping_call():
    original_limit = get_recompile_limit()
    assert run_overlapping(make_context_runner(dynamo.use_block_settings), get_recompile_limit) == 64
    assert get_recompile_limit() == original_limit


def test_trace_forward_restores_settings_after_overlapping_traces():
    trace_with_callback(lambda: None)  # the imports of a first trace add warning filters
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    original_filters = list(warnings.filters)
    original_stance = eval_frame._stance
    assert run_overlapping(trace_with_callback, get_stance) == "force_eager"
    assert eval_frame._stance is original_stance
    assert warnings.filters == original_filters
    assert not logger.disabled
    assert not logger.filters
    assert not is_in_torch_dispatch_mode()


def test_trace_forward_keeps_stance_of_other_threads():
    stances = []
    trace_with_callback(lambda: stances.append(run_in_other_thread(get_stance)))
    assert stances == ["default"]


def test_ignore_thread_warnings_keeps_warnings_of_other_threads():
    with warnings.catch_warnings(record=True, action="always") as records, ignore_thread_warnings():
        warnings.warn("this thread", stacklevel=1)
        run_in_other_thread(lambda: warnings.warn("other thread", stacklevel=1))
    assert [str(record.message) for record in records] == ["other thread"]


def test_disable_recording_keeps_records_of_other_threads():
    weight = torch.ones(1)
    with execution_log.disable_recording():
        execution_log.record_gemm(weight, "output", "row")
        run_in_other_thread(lambda: execution_log.record_gemm(weight, "output", "tensor"))
    assert execution_log.get_executed_gemms(weight) == {("output", "tensor")}


def test_use_matmul_hook_applies_to_its_own_model_until_it_exits():
    models = []

    @contextmanager
    def hook_new_model():
        models.append(nn.Identity())
        with matmul_hooks.use_matmul_hook(models[-1], print):
            yield

    def get_hooks():
        return [matmul_hooks.get_matmul_hook(model) for model in models]

    assert run_overlapping(make_context_runner(hook_new_model), get_hooks) == [None, print]
    assert get_hooks() == [None, None]


def test_is_tracing_is_false_while_other_thread_compiles():
    observations = []

    def observe_in_backend(graph, example_inputs):
        observations.append(run_in_other_thread(dynamo.is_tracing))
        return graph

    output = torch.compile(lambda x: x + dynamo.is_tracing(), backend=observe_in_backend)(torch.zeros(1))
    assert output.item() == 1
    assert observations == [False]
