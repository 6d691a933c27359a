"""Two ways to locate the first NaN or Inf of a training call. Neither runs a collective."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fp8plan.plan.plan import Plan
from fp8plan.runtime.compat import dtensor
from fp8plan.runtime.diagnostics.default_loss import find_first_tensor
from fp8plan.runtime.diagnostics.error_probe import ErrorProbe
from fp8plan.runtime.tensors.lazy_logits import LazyLogits
from fp8plan.trace.inputs import Inputs
from fp8plan.trace.wrapping import get_named_modules


class RerunLocator:
    """Checks the gradients after backward, and if one is not finite, runs the forward again to find the layer."""

    def __init__(self, model: nn.Module, plan: Plan, inputs: Inputs, device: torch.device) -> None:
        self._model = model
        self._plan = plan
        self._inputs = inputs
        self._device = device

    def find_location(self) -> str | None:
        """Return where the first value that is not finite is, or `None` if every gradient is finite."""
        grads = {name: tensor.grad for name, tensor in self._model.named_parameters() if tensor.grad is not None}
        if not grads:
            return None
        are_finite = torch.stack(torch._foreach_norm(list(grads.values()))).isfinite().tolist()
        non_finite_names = [name for name, is_finite in zip(grads, are_finite, strict=True) if not is_finite]
        if not non_finite_names:
            return None
        probe = ErrorProbe(self._model, self._plan)
        with (
            _record_first_non_finite(self._model) as module_names,
            probe.intercept_matmuls({}, should_measure=False),  # makes the blocks run eagerly
            torch.no_grad(),
            torch.random.fork_rng([self._device] if self._device.type == "cuda" else []),
        ):
            self._model(*self._inputs.args, **self._inputs.kwargs)
        if module_names:
            return f"the result of {module_names[0] or 'the model'}"
        return f"the gradient of {non_finite_names[-1]}"


@contextmanager
def _record_first_non_finite(model: nn.Module) -> Iterator[list[str]]:
    """Yield a list that receives the name of the first module of `model` whose output is not finite."""
    module_names: list[str] = []

    def check_output(name: str, module: nn.Module, args: Any, output: Any) -> None:
        tensors = (leaf for leaf in tree_leaves(output) if type(leaf) is Tensor and leaf.is_floating_point())
        if not module_names and not all(tensor.isfinite().all() for tensor in tensors):
            module_names.append(name)

    with ExitStack() as hooks:
        for name, module in get_named_modules(model).items():
            hooks.enter_context(module.register_forward_hook(partial(check_output, name)))
        yield module_names


class BoundaryLocator:
    """Checks the output of each block, and its gradient, as they are computed.

    This serves sharded models. A second forward would be a collective, and a rank holds only a shard of the gradients.
    """

    def __init__(self) -> None:
        self._locations: list[str] = []
        self._magnitudes: list[Tensor] = []
        """The largest magnitude at each of `_locations`. They stay on the device until `find_location`."""

    @contextmanager
    def hook_modules(self, model: nn.Module, plan: Plan) -> Iterator[None]:
        """Check the blocks of `model` and the norms and embeddings outside them, during a forward in this context."""
        modules = get_named_modules(model)
        outer_names = [op.module for op in plan.ops if op.block is None and op.kind in ("norm", "embedding")]
        with ExitStack() as hooks:
            for name in filter(None, dict.fromkeys((*plan.blocks, *outer_names))):
                hooks.enter_context(modules[name].register_forward_hook(partial(self._run_forward_hook, name)))
            yield

    def check_output(self, name: str, output: Any) -> None:
        """Check the first tensor of `output`, the result of the module `name`, and later its gradient."""
        tensor = find_first_tensor(output)
        if tensor is None or isinstance(tensor, LazyLogits) or not tensor.is_floating_point():
            return
        self._record_magnitude(f"the result of {name}", tensor)
        if tensor.requires_grad:
            tensor.register_hook(partial(self._record_magnitude, f"the gradient that reaches {name}"))

    def find_location(self) -> str | None:
        """Return the first checked tensor that is not finite, or `None` if there is none."""
        if not self._magnitudes:
            return None
        are_finite = torch.stack(self._magnitudes).isfinite().tolist()
        return None if all(are_finite) else self._locations[are_finite.index(False)]

    def _run_forward_hook(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self.check_output(name, output)

    def _record_magnitude(self, location: str, tensor: Tensor | None) -> None:
        if tensor is None:  # autograd passes an undefined gradient as `None`
            return
        values = dtensor.get_local_shard(tensor).detach()
        if values.numel():
            self._locations.append(location)
            self._magnitudes.append(torch.linalg.vector_norm(values, torch.inf).float())
