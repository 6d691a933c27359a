"""What the report says about padding."""

import fp8plan
from fp8plan.report.summaries import format_plan_title, summarize_plan
from tests.support import build_llama


def test_report_says_that_padding_is_skipped_or_why_not():
    model = build_llama()
    assert format_plan_title(fp8plan.analyze(model)).endswith("2 blocks, padding skipped")
    computing_plan = fp8plan.analyze(model, {"padding": "compute"})
    assert format_plan_title(computing_plan).endswith("2 blocks")
    assert "training computes masked tokens: the policy sets `padding: compute`" in summarize_plan(computing_plan)
