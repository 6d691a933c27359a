"""Selects the modules to compile, given the parameters that a script trains. Nothing here changes a module."""

import gc
import re
from collections.abc import Set

from torch import nn

from fp8plan.trace.wrapping import get_unsharded_shape

_LIBRARY_MODEL_CLASS_NAMES = frozenset({"PreTrainedModel", "PeftModel", "ModelMixin"})
"""The base classes of transformers, PEFT and diffusers. A frozen part of such a model belongs to that model."""
_AUXILIARY_MODEL_NAME = re.compile(r"(^|_)(teacher|ema|ref|reference|reward)(_|$)")


def find_root_modules(parameter_ids: Set[int]) -> list[nn.Module]:
    """Return each live module that has no parent and holds one of `parameter_ids`, in descending order of size.

    A parameter has no reference to its module, and a copied or unpickled module passes no registration hook, so this
    searches the objects of the garbage collector.
    """
    gc.collect()
    modules = [value for value in gc.get_objects() if issubclass(type(value), nn.Module) and "_modules" in vars(value)]
    child_ids = {id(child) for module in modules for child in module.children()}
    roots = [
        module for module in modules if id(module) not in child_ids and contains_any_parameter(module, parameter_ids)
    ]
    return sorted(roots, key=lambda root: (-len(get_parameter_ids(root)), type(root).__name__))


def select_models(module: nn.Module, trained_ids: Set[int], compiled_ids: Set[int]) -> list[nn.Module]:
    """Return the outermost modules in `module` that hold trained parameters, and no untrained or compiled model.

    `trained_ids` and `compiled_ids` are IDs of parameters. Of a module that is split, only children with several weight
    matrices are selected, so a single layer beside a model stays as it is.
    """
    module = vars(module)["_modules"].get("_orig_mod", module)
    if not contains_any_parameter(module, trained_ids - compiled_ids) or not count_weight_matrices(module):
        return []
    if not contains_any_parameter(module, compiled_ids) and not _should_split(module, trained_ids):
        return [module]
    children = _list_trained_children(module, trained_ids)
    return [model for child in children for model in select_models(child, trained_ids, compiled_ids)]


def get_parameter_ids(module: nn.Module) -> set[int]:
    return set(map(id, module.parameters()))


def get_trainable_ids(module: nn.Module) -> set[int]:
    return {id(parameter) for parameter in module.parameters() if parameter.requires_grad}


def contains_any_parameter(module: nn.Module, parameter_ids: Set[int]) -> bool:
    return any(id(parameter) in parameter_ids for parameter in module.parameters())


def is_library_model(module: nn.Module) -> bool:
    """Return whether `module` is a model of transformers, PEFT or diffusers."""
    return any(cls.__name__ in _LIBRARY_MODEL_CLASS_NAMES for cls in type(module).__mro__)


def count_weight_matrices(module: nn.Module) -> int:
    """Return the number of parameters of `module` that have two or more dimensions and are not embeddings."""
    layers = (layer for layer in module.modules() if not isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    return sum(len(get_unsharded_shape(weight)) > 1 for layer in layers for weight in layer.parameters(recurse=False))


def _should_split(module: nn.Module, trained_ids: Set[int]) -> bool:
    """Return whether the children of `module` must be compiled in place of `module` itself."""
    if not _has_forward(module) or _contains_untrained_model(module, trained_ids):
        return True
    if not any(cls.__name__ == "LightningModule" for cls in type(module).__mro__):
        return False
    # `training_step` often calls the child directly, even if the LightningModule has a `forward`.
    matrix_count = count_weight_matrices(module)
    children = _list_trained_children(module, trained_ids)
    return any(_has_forward(child) and 2 * count_weight_matrices(child) >= matrix_count for child in children)


def _has_forward(module: nn.Module) -> bool:
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return owner is not nn.Module and owner.__name__ != "LightningModule"


def _contains_untrained_model(module: nn.Module, trained_ids: Set[int]) -> bool:
    """Return whether `module` contains a model such as a teacher. A frozen block in a stack of blocks is not one."""
    if is_library_model(module) or isinstance(module, nn.ModuleList | nn.Sequential):
        return False
    trained_children = _list_trained_children(module, trained_ids)
    for child in module.children():
        if child in trained_children:
            if _contains_untrained_model(child, trained_ids):
                return True
        elif count_weight_matrices(child) > 1:
            return True
    return False


def _list_trained_children(module: nn.Module, trained_ids: Set[int]) -> list[nn.Module]:
    """Return the children of `module` that have several weight matrices and a trained parameter.

    An optimizer over all parameters of `module` also holds a teacher that was not frozen. Only its name identifies
    that, so the name excludes a child as long as another child remains.
    """
    children = {
        name: child
        for name, child in module.named_children()
        if count_weight_matrices(child) > 1 and contains_any_parameter(child, trained_ids)
    }
    main_children = [child for name, child in children.items() if not _AUXILIARY_MODEL_NAME.search(name)]
    return main_children or list(children.values())
