"""Runs gradient reductions beside the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class ReductionStream:
    """Runs one reduction at a time on the CUDA `stream`, or on the current stream if that is `None`."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._stream = stream
        self._inputs: list[Tensor] = []

    @contextmanager
    def run_reduction(self, inputs: list[Tensor]) -> Iterator[None]:
        """Run the body on the stream. `inputs`, which the current stream has written, stay alive until it ends."""
        if self._stream is None:
            yield
            return
        self.wait_for_reduction()
        self._inputs = inputs
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield

    def wait_for_reduction(self) -> None:
        """Make the current stream wait for the last reduction, after which it may reuse the memory of the inputs."""
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._inputs = []
