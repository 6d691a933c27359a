import pytest

import fp8plan
from fp8plan.policy.loader import load_policy
from tests.support import build_llama

GIB = 2**30


@pytest.mark.parametrize(
    ("text", "expected_bytes"),
    [
        ("40GiB", 40 * GIB),
        ("40 gib", 40 * GIB),
        ("40\N{NO-BREAK SPACE}GiB", 40 * GIB),
        ("'40Gi'", 40 * GIB),
        ("40960MiB", 40 * GIB),
        ("40_960 MiB", 40 * GIB),
        ("42949672960", 40 * GIB),
        ("42,949,672,960 bytes", 40 * GIB),
        ("24GB", 24 * 10**9),
        ("24g", 24 * 10**9),
        ("7.5GiB", 7.5 * GIB),
        ("7,5 GiB", 7.5 * GIB),
        ("Auto", None),
    ],
)
def test_memory_limit_accepts_common_spellings(tmp_path, text, expected_bytes):
    path = tmp_path / "my.yaml"
    path.write_text(f"memory_limit: {text}", encoding="utf-8")
    assert load_policy(path).memory_limit == expected_bytes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("40", "it has no unit"),
        ("0.9", "it has no unit"),
        ("80%", '"%" is not a unit of bytes'),
        ("40 gigs", '"gigs" is not a unit of bytes'),
        ("-4GiB", "it is negative"),
        ("0GiB", "it is less than 1 MiB"),
        ("40,960 MiB", '"," may be a decimal point or a thousands separator'),
        ("1.2.3GiB", '"1.2.3" is not a number'),
        ("40GiB per GPU", "it is not a number followed by a unit"),
        ("9" * 400, "it is more than 1 PiB"),
    ],
    ids=lambda value: value[:16],
)
def test_memory_limit_error_names_line_value_and_cause(tmp_path, text, cause):
    path = tmp_path / "my.yaml"
    path.write_text(f"extends: o2\nmemory_limit: {text}")
    with pytest.raises(fp8plan.Fp8PlanError) as error:
        load_policy(path)
    assert f'my.yaml:2: `memory_limit` cannot be "{text}": {cause}\n' in str(error.value)


def test_memory_limit_is_inherited_until_auto_overrides_it(tmp_path):
    path = tmp_path / "base.yaml"
    path.write_text("memory_limit: 2GiB\nrecompute: script")
    inherited = load_policy({"extends": str(path)})
    assert (inherited.recompute, inherited.memory_limit) == ("script", 2 * GIB)
    assert load_policy({"extends": str(path), "memory_limit": "auto"}).memory_limit is None


def test_diff_shows_recompute_and_memory_limit():
    model = build_llama()
    limited = fp8plan.analyze(model, {"recompute": "script", "memory_limit": 2 * GIB})
    changes = fp8plan.diff(fp8plan.analyze(model), limited).changes
    assert [(change.role, change.before, change.after) for change in changes] == [
        ("recompute", "auto", "script"),
        ("memory_limit", "auto", "2.0GiB"),
    ]
