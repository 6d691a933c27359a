"""Decides which matmuls Transformer Engine runs: those in its layers, and under `backend: te` all that it supports."""

from collections import defaultdict
from collections.abc import Sequence

from fp8plan.errors import PolicyError
from fp8plan.formats import ALIGNMENT, GEMMS
from fp8plan.plan.model_info import MatmulInfo
from fp8plan.plan.plan import ALL_BF16_MATMUL, MatmulPlan
from fp8plan.policy.resolved import Policy


def assign_backends(infos: Sequence[MatmulInfo], matmuls: Sequence[MatmulPlan], policy: Policy) -> list[MatmulPlan]:
    """Return `matmuls` with the backend of each set, and with precisions that this backend supports."""
    precisions_by_module = defaultdict(set)
    for matmul in matmuls:
        precisions_by_module[matmul.module].add(matmul.gemm_precisions)

    assigned = []
    for info, matmul in zip(infos, matmuls, strict=True):
        if info.in_te_layer:
            is_layer_uniform = len(precisions_by_module[info.module]) == 1
            assigned.append(_plan_te_layer_matmul(info, matmul, is_layer_uniform))
        elif policy.backend == "te":
            assigned.append(_use_te_if_supported(info, matmul))
        elif "delayed" in matmul.gemm_precisions:
            raise PolicyError(
                f"{policy.name}: `scaling: delayed` is a recipe of Transformer Engine\n"
                "  Add `backend: te`, or use `tensor`, which is as fast and never clips."
            )
        else:
            assigned.append(matmul)
    return assigned


def _plan_te_layer_matmul(info: MatmulInfo, matmul: MatmulPlan, is_layer_uniform: bool) -> MatmulPlan:
    """Plan a matmul inside a Transformer Engine layer, which runs in bf16 if its FP8 settings are unsupported."""
    if matmul.precision == "bf16":
        return _assign_te(matmul)
    if is_layer_uniform:
        unsupported_reason = _find_te_unsupported_reason(info, matmul)
    else:
        unsupported_reason = "runs all matmuls of a layer in the same precision"
    if unsupported_reason is None:
        return _assign_te(matmul)
    reason = f"Transformer Engine {unsupported_reason}"
    return matmul.model_copy(update=ALL_BF16_MATMUL | {"backend": "te", "reason": reason})


def _use_te_if_supported(info: MatmulInfo, matmul: MatmulPlan) -> MatmulPlan:
    """Plan a torch matmul under `backend: te`. It uses fp8plan's kernels if its FP8 settings are unsupported."""
    if matmul.precision == "bf16":
        return matmul
    unsupported_reason = _find_te_unsupported_reason(info, matmul)
    if unsupported_reason is None:
        return _assign_te(matmul)
    update = {gemm: "tensor" for gemm in GEMMS if getattr(matmul, gemm) == "delayed"}
    update["reason"] = f"on fp8plan's kernels, since Transformer Engine {unsupported_reason}"
    return matmul.model_copy(update=update)


def _assign_te(matmul: MatmulPlan) -> MatmulPlan:
    """Return `matmul` on Transformer Engine, which saves activations in the matmul's precision and fuses no loss."""
    return matmul.model_copy(update={"backend": "te", "saved": matmul.precision, "fused_loss": False})


def _find_te_unsupported_reason(info: MatmulInfo, matmul: MatmulPlan) -> str | None:
    """Return why Transformer Engine cannot run `matmul` in FP8, as a phrase that follows its name, or `None`."""
    if info.experts or (matmul.fused_loss and not info.in_te_layer):
        return "is not used for stacked experts or a fused loss"
    if len(set(matmul.gemm_precisions)) > 1:
        return "runs a matmul's three GEMMs in the same precision"
    if matmul.output == "row":
        return "has no recipe with row scales"
    if any(width % ALIGNMENT for width in info.widths):
        return f"needs weight dimensions that are multiples of {ALIGNMENT}"
    return None
