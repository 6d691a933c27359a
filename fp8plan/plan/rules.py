"""Matches a policy's rules against matmuls and parameters, and rejects rules that match nothing."""

from typing import Any, TypeAlias

from fp8plan.errors import PolicyError, suggest_name
from fp8plan.formats import TENSOR_ROLES
from fp8plan.plan.model_info import MatmulInfo, ModelInfo, ParamInfo
from fp8plan.policy import globs
from fp8plan.policy.resolved import LocatedRule, Policy
from fp8plan.policy.schema import Match

RuleTarget: TypeAlias = MatmulInfo | ParamInfo

LIST_NAMES_HINT = "`fp8plan analyze --all` lists every name."
_COMMON_HEAD_NAMES = ("output", "out", "head", "lm_head", "classifier", "logits", "output_layer")


def find_matching_rules(target: RuleTarget, policy: Policy, model_info: ModelInfo) -> list[LocatedRule]:
    """Return the rules of `policy` that match `target` and have a setting for it, in the policy's order."""
    return [rule for rule in policy.rules if _is_applicable(rule, target, len(model_info.blocks))]


def select_rule_settings(rule: LocatedRule, target: RuleTarget) -> dict[str, Any]:
    """Return the settings of `rule` that concern `target`: tensor roles for a parameter, the others for a matmul."""
    if isinstance(target, ParamInfo):
        return {key: value for key, value in rule.settings.items() if key in TENSOR_ROLES}
    return {key: value for key, value in rule.settings.items() if key not in TENSOR_ROLES}


def check_rules(policy: Policy, model_info: ModelInfo) -> None:
    """Raise `PolicyError` for a rule without effect, which would leave the model in an unintended precision."""
    targets: list[RuleTarget] = [*model_info.matmuls, *model_info.params]
    block_count = len(model_info.blocks)
    for rule in policy.rules:
        for match in _split_match(rule.match):
            if not any(_is_match(match, target, block_count) for target in targets):
                hint = _format_hint(match, model_info)
                raise PolicyError(f"{rule.source_location}: this rule matches nothing: {match}\n  {hint}")
        if not any(_is_applicable(rule, target, block_count) for target in targets):
            raise PolicyError(
                f"{rule.source_location}: this rule sets how a matmul runs, but matches none: {rule.match}\n"
                "  Norms, biases and embeddings have no matmul. `fp8plan analyze --all` lists every matmul."
            )


def _is_applicable(rule: LocatedRule, target: RuleTarget, block_count: int) -> bool:
    return bool(select_rule_settings(rule, target)) and _is_match(rule.match, target, block_count)


def _is_match(match: Match, target: RuleTarget, block_count: int) -> bool:
    """Return whether `target` meets every condition that `match` sets."""
    if match.block is not None:
        if target.block is None:
            return False
        negative_index = target.block - block_count
        if target.block not in match.block and negative_index not in match.block:
            return False
    return (
        (match.kind is None or any(kind in match.kind for kind in target.kinds))
        and (match.op is None or any(op in match.op for op in target.ops))
        and (match.min_width is None or min(target.widths) >= match.min_width)
        and (match.max_width is None or min(target.widths) <= match.max_width)
        and (match.name is None or any(globs.matches_glob(glob, name) for glob in match.name for name in target.names))
    )


def _split_match(match: Match) -> list[Match]:
    """Return a match for each name and each block of `match`, then `match` itself.

    Each is checked separately, so that a valid list entry cannot mask an invalid one.
    """
    name_matches = [Match(name=(glob,)) for glob in match.name or ()]
    block_matches = [Match(block=(index,)) for index in match.block or ()]
    return [*name_matches, *block_matches, match]


def _format_hint(match: Match, model_info: ModelInfo) -> str:
    """Return advice for a `match` that matches nothing."""
    if match.block and not match.name:
        return f"The model has {len(model_info.blocks)} blocks, numbered from 0. {LIST_NAMES_HINT}"
    if not match.name or match != Match(name=match.name):
        return f"No matmul or tensor meets every condition. {LIST_NAMES_HINT}"

    glob = match.name[0]
    parameter_names = [name for param in model_info.params for name in param.names]
    names = list(dict.fromkeys(prefix for name in parameter_names for prefix in globs.iter_prefixes(name)))
    any_depth_glob = f"**.{glob.lstrip('*.').rstrip('*')}"
    if any(globs.matches_glob(any_depth_glob, name) for name in names):
        return f'Did you mean "{any_depth_glob}"? `*` stands for one name, `**` for several.'

    head_names = [info.name for info in model_info.matmuls if info.kind == "head"]
    if head_names and glob.lower() in _COMMON_HEAD_NAMES:
        return f'Did you mean "{head_names[0]}"? {LIST_NAMES_HINT}'

    index_globs = list(dict.fromkeys(map(_replace_indices_with_wildcards, names)))
    suffix_globs = [f"**.{name.rpartition('.')[2]}" for name in index_globs]
    return suggest_name(glob.lower(), [*names, *index_globs, *suffix_globs], cutoff=0.3) + LIST_NAMES_HINT


def _replace_indices_with_wildcards(name: str) -> str:
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))
