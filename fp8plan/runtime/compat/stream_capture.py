"""Whether a CUDA graph is being captured. torch's query raises in a build without CUDA."""

import torch


def is_stream_capturing(device: torch.device) -> bool:
    """Return whether `device` is a GPU whose current stream is capturing, so that the host must not wait for it."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
