"""The policies that `fit` and `check` write."""

import textwrap
from collections.abc import Sequence
from typing import Any

import yaml

from fp8plan.plan.check_results import CheckResult
from fp8plan.plan.fit import FitResult
from fp8plan.policy.schema import FORMAT
from fp8plan.report import tables


def _with_header(sentences: Sequence[str], settings: dict[str, Any]) -> str:
    header = [f"# {line}\n" for sentence in sentences for line in textwrap.wrap(tables.printable(sentence), 100)]
    return "".join(header) + yaml.safe_dump({"format": FORMAT, **settings}, sort_keys=False)


def fit_summary(found: FitResult, budget: int) -> list[str]:
    plan = found.plan
    assert plan.forecast is not None
    setting = plan.forecast.setting
    gpus = f"{plan.gpus} GPUs under {plan.engine}, each with" if plan.engine != "none" else "one GPU with"
    checkpointing = "Turn on activation checkpointing." if setting.checkpointing else "No activation checkpointing."
    peak, step = tables.size(plan.memory.peak_bytes), tables.duration(plan.forecast.step.ms)
    return [
        f"The most precise policy for {plan.model} on {gpus} {tables.size(budget)}.",
        f"Assumed on each GPU: AdamW, and {tables.batch_of(setting)}. {checkpointing}",
        f"Forecast: a peak of {peak}, and {step} a step on the {tables.card_of(setting)}.",
    ]


def format_fit_policy(found: FitResult, budget: int) -> str:
    text = _with_header(fit_summary(found, budget), {key: v for key, v in found.settings.items() if key != "defaults"})
    lines = [f"  {f'{key}: {value}':<18}# {found.notes[key]}\n" for key, value in found.settings["defaults"].items()]
    return text + "".join(["defaults:\n", *lines] if lines else [])


def check_policy(checked: CheckResult, extends: str) -> str:
    return _with_header(tables.verdict(checked), {"extends": extends, "rules": checked.rules})
