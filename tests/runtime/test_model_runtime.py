"""The lifecycle of a compiled model, and what re-plans it."""

import copy
import logging

import pytest
import torch

import fp8plan
from fp8plan.errors import Fp8PlanWarning, VerifyError
from fp8plan.runtime.model_runtime import Lifecycle
from fp8plan.runtime.parameters.module_state import get_runtime
from tests.support import ResidualNet, build_llama, compile_and_cast, make_batch, make_fp8_policy

pytestmark = pytest.mark.usefixtures("eager")


def get_dtypes(model):
    return [parameter.dtype for parameter in model.parameters()]


def test_lifecycle_follows_the_first_batch_and_copies():
    x = torch.randn(4, 32)
    model = fp8plan.compile(ResidualNet(), make_fp8_policy())
    assert get_runtime(model).lifecycle is Lifecycle.AWAITING_INPUTS
    model(x)
    assert get_runtime(model).lifecycle is Lifecycle.PLANNED
    model_copy = copy.deepcopy(model)
    with torch.no_grad():
        model_copy(x)
    assert get_runtime(model_copy).lifecycle is Lifecycle.INACTIVE_COPY
    model_copy(x)
    assert get_runtime(model_copy).lifecycle is Lifecycle.PLANNED


def test_plan_of_and_verify_leave_a_deep_copy_in_fp32():
    model = fp8plan.compile(build_llama(), make_fp8_policy())
    model_copy = copy.deepcopy(model)
    assert fp8plan.plan_of(model_copy) == fp8plan.plan_of(model)
    with pytest.raises(VerifyError, match="has not run since it was copied"):
        fp8plan.verify(model_copy)
    assert set(get_dtypes(model_copy)) == {torch.float32}


CHANGES = {
    "frozen or unfrozen": lambda model: model.model.layers[0].mlp.requires_grad_(False),
    "was cast": lambda model: model.float(),
    "resized": lambda model: model.resize_token_embeddings(272, mean_resizing=False),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_plan_of_predicts_the_next_plan_without_applying_it(reason):
    model = fp8plan.compile(build_llama(), make_fp8_policy("o3"))
    CHANGES[reason](model)
    dtypes = get_dtypes(model)
    predicted = fp8plan.plan_of(model)
    assert get_dtypes(model) == dtypes
    model(**make_batch())
    assert not fp8plan.diff(get_runtime(model).plan, predicted)


@pytest.mark.parametrize("reason", CHANGES)
def test_replanning_is_logged_once_with_its_reason(reason, caplog):
    model = compile_and_cast(build_llama(), make_fp8_policy())
    CHANGES[reason](model)
    with caplog.at_level(logging.DEBUG, "fp8plan"):
        model(**make_batch())
        model(**make_batch())
    (message,) = [message for message in caplog.messages if message.startswith("re-planning LlamaForCausalLM")]
    assert reason in message


def test_eager_fallback_is_logged_with_its_reason(caplog):
    model = fp8plan.compile(build_llama(), make_fp8_policy())
    with caplog.at_level(logging.DEBUG, "fp8plan"):
        model(**make_batch(), use_cache=True)
    assert "LlamaDecoderLayer runs eagerly: it is trained with a key-value cache" in caplog.messages


def test_zero_fp8_warning_points_at_the_users_line():
    with pytest.warns(Fp8PlanWarning, match="0% of") as warnings:
        fp8plan.compile(build_llama())
    assert [warning.filename for warning in warnings if warning.category is Fp8PlanWarning] == [__file__]
