"""Loads the MODEL argument of a command: a Python file or a Hugging Face model."""

import contextlib
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fp8plan.errors import Fp8PlanError, ModelError, suggest_name
from fp8plan.global_settings import SharedContext
from fp8plan.trace import huggingface
from fp8plan.trace.recorder import describe_exception

WeightMode = Literal["none", "random", "real"]

_stdout_redirection = SharedContext(lambda: contextlib.redirect_stdout(sys.stderr))


class LoadedModel(NamedTuple):
    """A model, with the `example_inputs` and the `loss` function that its Python file defines, if any."""

    model: nn.Module
    example_inputs: Any = None
    loss: Callable[..., Any] | None = None


def load_model(
    source: str, weights: WeightMode = "none", device: str = "cpu", dtype: torch.dtype | None = None
) -> LoadedModel:
    """Load `source`: `model.py`, `model.py:name`, a Hugging Face id, a checkpoint directory or a config file.

    With `weights="none"`, the parameters are on the meta device; otherwise the model is on `device`. A Python file's
    code sets the weights under both "random" and "real". `dtype` applies to a Hugging Face model without real weights.
    """
    file_name, _, attribute_name = source.rpartition(":")
    if file_name.lower().endswith(".py"):
        return _load_python_file(Path(file_name), attribute_name, weights, device)
    if source.lower().endswith(".py"):
        return _load_python_file(Path(source), "", weights, device)

    if weights == "real":
        with torch.device("cpu"):
            model = huggingface.build_pretrained_model(source, with_weights=True)
        return LoadedModel(model.to(device))
    with torch.device("meta" if weights == "none" else device):
        return LoadedModel(huggingface.build_pretrained_model(source, dtype=dtype))


def _load_python_file(path: Path, attribute_name: str, weights: WeightMode, device: str) -> LoadedModel:
    if not path.is_file():
        suggestion = suggest_name(path.name, (sibling.name for sibling in path.parent.glob("*.py")))
        raise ModelError(
            f"the model file {path} does not exist\n"
            f"  {suggestion}Pass the path of the Python file that defines the model."
        )
    with (
        _stdout_redirection,  # the file's prints must not corrupt the JSON on standard output
        _move_parameters_to_meta() if weights == "none" else contextlib.nullcontext(),
        _wrap_user_errors(path),
    ):
        python_module = _import_file(path)
        model = _resolve_model(python_module, attribute_name or _find_model_name(python_module, path), path)
        example_inputs = getattr(python_module, "example_inputs", None)
        if callable(example_inputs):
            example_inputs = example_inputs()
    if weights != "none":
        model = model.to(device)
    return LoadedModel(model, example_inputs, getattr(python_module, "loss", None))


@contextlib.contextmanager
def _move_parameters_to_meta() -> Iterator[None]:
    """Move each parameter to the meta device when it is registered, before it is initialized.

    Other tensors stay real, because constructors compute with them and call `.item()` on the results.
    """
    thread_id = threading.get_ident()  # the hook is called in all threads

    def move_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if threading.get_ident() != thread_id or parameter.is_meta or nn.parameter.is_lazy(parameter):
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(move_to_meta), _IgnoreDeviceMovesMode():
        yield


class _IgnoreDeviceMovesMode(TorchFunctionMode):
    """Makes `model.to(device)` a no-op, as it raises for meta tensors. A dtype is ignored too: the plan sets it."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda or (func in (torch.Tensor.to, torch.Tensor.cpu) and args[0].is_meta):
            return args[0]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _wrap_user_errors(path: Path) -> Iterator[None]:
    """Re-raise any exception from the code in `path` as a `ModelError` that shows the user's line."""
    try:
        yield
    except Fp8PlanError:
        raise
    except (Exception, SystemExit) as error:  # the file is the user's code, and may raise anything
        raise ModelError(f"{path} raised {describe_exception(error)}") from error


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("fp8plan_model_file", path)
    assert spec is not None
    assert spec.loader is not None
    python_module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = python_module
    sys.path.insert(0, str(path.resolve().parent))
    spec.loader.exec_module(python_module)
    return python_module


def _resolve_model(python_module: ModuleType, name: str, path: Path) -> nn.Module:
    """Return the attribute `name` of `python_module`, or its result if it is a class or a function."""
    if not hasattr(python_module, name):
        suggestion = suggest_name(name, vars(python_module))
        raise ModelError(
            f'{path} does not define "{name}"\n  {suggestion}Name a model, its class or a function that builds it.'
        )
    value = getattr(python_module, name)
    if callable(value) and not isinstance(value, nn.Module):
        required_names = _list_required_arguments(value)
        if required_names:
            raise ModelError(
                f"{path}: {name} needs {', '.join(required_names)}\n"
                "  Add a `build_model()` function that passes these arguments."
            )
        value = value()
    if not isinstance(value, nn.Module):
        raise ModelError(
            f'{path}: "{name}" resolves to a {type(value).__name__}\n  It must be, or return, a torch.nn.Module.'
        )
    return value


def _list_required_arguments(function: Callable[..., Any]) -> list[str]:
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def _find_model_name(python_module: ModuleType, path: Path) -> str:
    """Return `build_model`, else `model`, else the name of the file's only root module instance or class."""
    if hasattr(python_module, "build_model"):
        return "build_model"
    if isinstance(getattr(python_module, "model", None), nn.Module):
        return "model"
    names = _find_root_instances(python_module) or _find_root_classes(python_module)
    if not names:
        raise ModelError(f"{path} defines no model\n  Add a `build_model()` function that returns a torch.nn.Module.")
    if len(names) > 1:
        raise ModelError(f"{path} defines several models: {', '.join(names)}\n  Choose one: {path}:{names[-1]}")
    return names[0]


def _find_root_instances(python_module: ModuleType) -> list[str]:
    """Return the names of the module instances that have parameters and are not submodules of another."""
    models = {
        name: value
        for name, value in vars(python_module).items()
        if isinstance(value, nn.Module) and next(value.parameters(), None) is not None
    }
    submodule_ids = {id(module) for model in models.values() for module in model.modules() if module is not model}
    return [name for name, model in models.items() if id(model) not in submodule_ids]


def _find_root_classes(python_module: ModuleType) -> list[str]:
    """Return the names of the file's module classes that none of the others refers to or inherits from."""
    classes = {
        name: value
        for name, value in vars(python_module).items()
        if isinstance(value, type) and issubclass(value, nn.Module) and value.__module__ == python_module.__name__
    }
    referenced_names: set[str] = set()
    for name, module_class in classes.items():
        referenced_names |= _collect_method_references(module_class) - {name}
        referenced_names |= {base.__name__ for base in module_class.__bases__}
    return [name for name in classes if name not in referenced_names]


def _collect_method_references(module_class: type) -> set[str]:
    """Return the global and attribute names in the methods of `module_class`, nested functions included."""
    names: set[str] = set()
    pending = [member.__code__ for member in vars(module_class).values() if inspect.isfunction(member)]
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        pending.extend(constant for constant in code.co_consts if inspect.iscode(constant))
    return names
