"""Detects that a model's modules or parameters have changed since its plan was applied."""

from collections.abc import Iterable
from functools import partial
from itertools import chain
from operator import attrgetter, gt, is_not, methodcaller, ne
from typing import Any

from torch import nn

from fp8plan.runtime.compat.guards import DictVersionGuard
from fp8plan.runtime.compat.tensor_subclasses import disable_subclass_functions
from fp8plan.runtime.integrations import trl_losses
from fp8plan.runtime.parameters.registry import PARAMETER_STATE_ATTR, get_persistent_parameter, is_planned_trainable
from fp8plan.trace import huggingface
from fp8plan.trace.wrapping import WRAPPER_CHILD_NAMES, get_unsharded_shape

# These are C callables, because `is_valid` runs before every forward while the GPU is idle.
_get_tensor_properties = attrgetter("__class__", "dtype", "shape", "device")
_get_requires_grad = attrgetter("requires_grad")
_get_parameter_state = methodcaller("get", PARAMETER_STATE_ATTR)
_is_not_none = partial(is_not, None)


class ModelGuard:
    """A snapshot of a model, with a fast check that nothing has changed and an exact comparison of two snapshots."""

    def __init__(self, model: nn.Module) -> None:
        modules = [model]
        named_parameters = []
        for module in modules:
            modules += [child for child in module._modules.values() if child is not None]
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    named_parameters.append((name, get_persistent_parameter(parameter)))
        parameters = [parameter for _, parameter in named_parameters]

        # Wrappers are not counted and the shapes are sorted, because a wrapper moves parameters down the tree.
        module_count = sum(WRAPPER_CHILD_NAMES.isdisjoint(module._modules) for module in modules)
        distinct_parameter_count = len(set(map(id, parameters)))  # decreases when weights are tied
        shapes = sorted((name, get_unsharded_shape(parameter)) for name, parameter in named_parameters)
        self.architecture = (module_count, distinct_parameter_count, *shapes)
        """A change of this needs a new trace."""
        self._plan_inputs = {
            "a parameter was replaced": [(id(tensor), PARAMETER_STATE_ATTR in vars(tensor)) for tensor in parameters],
            "a parameter was cast": [parameter.dtype for parameter in parameters],
            "a parameter left FP8 storage": list(map(type, parameters)),
            "a parameter was moved": [parameter.device for parameter in parameters],
            "another library patched or restored `forward`": huggingface.is_forward_patched(model),
            "TRL's loss began or ceased to call the head": trl_losses.calls_planned_head(model),
        }
        """A change of one of these needs only a new plan. Each key describes that change."""
        self._requires_grad = list(map(_get_requires_grad, parameters))

        # Only the tables are referenced: a parameter that an engine replaces must be freed at once.
        tables = [table for module in modules for table in (module._modules, module._parameters)]
        self._tree_guard = DictVersionGuard(tables, keeps_values=False)
        self._parameter_tables: list[Any] = [module._parameters for module in modules if module._parameters]
        self._pretrained_attributes = [vars(module) for module in modules if hasattr(type(module), "base_model_prefix")]
        self._snapshot = self._take_snapshot(self._list_parameters())
        self._is_planned_trainable = list(map(is_planned_trainable, parameters))

    def is_valid(self, ignores_freezing: bool) -> bool:
        """Return whether the model is certainly unchanged. `find_failed_guard` tells whether a change matters."""
        if not self._tree_guard.is_unchanged():
            return False
        parameters = self._list_parameters()
        if self._take_snapshot(parameters) != self._snapshot:
            return False
        return self._matches_planned_trainable(map(_get_requires_grad, parameters), ignores_freezing)

    def find_failed_guard(self, current: "ModelGuard", ignores_freezing: bool) -> str | None:
        """Return the first difference from `current` that needs a new plan, or `None` if there is none."""
        if current.architecture != self.architecture:
            return "modules or parameters were added, removed, tied or resized"
        for change, values in self._plan_inputs.items():
            if current._plan_inputs[change] != values:
                return change
        if not current._matches_planned_trainable(current._requires_grad, ignores_freezing):
            return "a parameter was frozen or unfrozen"
        return None

    def _matches_planned_trainable(self, requires_grad: Iterable[bool], ignores_freezing: bool) -> bool:
        """Return whether the plan trains exactly the parameters with `requires_grad`, or more if `ignores_freezing`."""
        return not any(map(gt if ignores_freezing else ne, requires_grad, self._is_planned_trainable))

    def _list_parameters(self) -> list[Any]:
        return list(filter(_is_not_none, chain.from_iterable(map(dict.values, self._parameter_tables))))

    def _take_snapshot(self, parameters: list[Any]) -> list[Any]:
        parameter_states = map(_get_parameter_state, map(vars, parameters))
        forwards = (attributes.get("forward") for attributes in self._pretrained_attributes)
        with disable_subclass_functions():  # an `Fp8Weight` would run Python for each property
            return [*map(id, chain(parameter_states, forwards)), *map(_get_tensor_properties, parameters)]
