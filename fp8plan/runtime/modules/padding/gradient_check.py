"""Checks in backward whether skipped tokens have a gradient, without making the device wait for the host."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fp8plan.runtime.compat.autograd import enqueue_backward_callback


class GradientFindings(NamedTuple):
    """Which tokens of a block's output have a gradient other than zero. NaN counts as none."""

    reads_skipped_tokens: bool
    reads_selected_tokens: bool


def check_gradient(
    grad: Tensor, is_selected: Tensor, is_mask_violated: Tensor | None, on_findings: Callable[[GradientFindings], None]
) -> None:
    """Call `on_findings` at the end of the running backward, with the findings for the padded gradient `grad`.

    `is_mask_violated` is a boolean scalar, which is true if the mask of some block shows a skipped token.
    """
    is_selected = is_selected.flatten()
    has_gradient = torch.linalg.vector_norm(grad.detach().reshape(len(is_selected), -1), torch.inf, dim=1) > 0
    reads_skipped_tokens = (has_gradient & ~is_selected).any()
    if is_mask_violated is not None:
        reads_skipped_tokens |= is_mask_violated
    flags = torch.stack([reads_skipped_tokens, (has_gradient & is_selected).any()])
    host_flags = flags.to("cpu", non_blocking=flags.is_cuda)
    copy_event = torch.cuda.current_stream(flags.device).record_event() if flags.is_cuda else None

    def report_findings() -> None:
        if copy_event is not None:  # the device has the rest of backward queued behind this event
            copy_event.synchronize()
        on_findings(GradientFindings(*host_flags.tolist()))

    enqueue_backward_callback(report_findings)
