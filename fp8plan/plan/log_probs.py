"""Plans the matmuls of models whose log-probabilities a trainer subtracts from each other, as DPO and GRPO do.

FP8's rounding error cancels in that difference only if both calls round alike, although they may batch a sequence with
different neighbors. "Policy model" is the trainer's term for the trained model, as opposed to its reference model.
"""

from collections.abc import Sequence
from dataclasses import replace

from fp8plan.formats import GEMMS, GemmPrecision
from fp8plan.plan.matmul_planner import has_fp8_gemm
from fp8plan.plan.model_info import MatmulInfo
from fp8plan.plan.plan import ALL_BF16_GEMMS, MatmulPlan
from fp8plan.policy.resolved import Policy

_BATCH_INVARIANT_REASON = "log-probabilities are compared, so no scale may depend on the batch"
_REFERENCE_REASON = "a reference model computes as the policy model does"


def create_reference_policy(policy: Policy, matmuls: Sequence[MatmulPlan]) -> Policy:
    """Return the policy for the reference of a model that has the planned `matmuls` under `policy`.

    The rules are dropped, since they may name adapters that the reference lacks. Its weights stay in bf16, because a
    trainer may update them.
    """
    return replace(
        policy,
        defaults={**policy.defaults, **ALL_BF16_GEMMS, "weight": "bf16"},
        rules=(),
        compares_log_probs=True,
        policy_model_gemms={_strip_peft_names(matmul.name): matmul.gemm_precisions for matmul in matmuls},
    )


def plan_compared_matmul(info: MatmulInfo, matmul: MatmulPlan, policy: Policy) -> MatmulPlan:
    """Return `matmul`, the plan of `info`, with a forward result that is the same in every call that is compared."""
    policy_model_gemms = policy.policy_model_gemms
    if policy_model_gemms is not None and not info.unsupported_reason:
        precisions = policy_model_gemms.get(_strip_peft_names(matmul.name), matmul.gemm_precisions)
        gemms = dict(zip(GEMMS, precisions, strict=True))
        precision = "fp8" if has_fp8_gemm(gemms) else "bf16"
        matmul = matmul.model_copy(update={**gemms, "precision": precision, "reason": _REFERENCE_REASON})
    if matmul.output not in ("tensor", "delayed"):
        return matmul
    update: dict[str, GemmPrecision] = {gemm: "tensor" for gemm in GEMMS if getattr(matmul, gemm) == "delayed"}
    if not info.in_te_layer:  # Transformer Engine's own layers have no row scales
        update["output"] = "row"
    if not update:
        return matmul
    return matmul.model_copy(update={**update, "reason": f"{matmul.reason}; {_BATCH_INVARIANT_REASON}"})


def _strip_peft_names(name: str) -> str:
    """Return the name that the matmul `name` has in a model without adapters."""
    return name.removeprefix("base_model.model.").replace(".base_layer", "")
