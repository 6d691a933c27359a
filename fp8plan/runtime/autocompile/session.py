"""The settings and the patches of `fp8plan run`. This module does not import torch, so the script does that first."""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import wrapt

from fp8plan.policy.resolved import Policy

if TYPE_CHECKING:
    from fp8plan.plan.plan import Plan


@dataclass(frozen=True)
class Session:
    """The settings of one `fp8plan run`. Unpickling it starts the same session in a child process."""

    policy: Policy
    policy_argument: str
    """The value of `--policy` that loads `policy` from any working directory."""
    marker_path: Path
    """A file that this process or a child creates once it has a compiled model, and fills once it has verified one."""
    report_plan: Callable[["Plan"], None]
    should_verify: bool

    def __reduce__(self) -> Any:
        return start_session, tuple(vars(self).values())

    def record_compiled_model(self) -> None:
        """Create `marker_path`, unless the script has returned and its directory is deleted."""
        if self.marker_path.parent.is_dir():
            self.marker_path.touch()

    def record_verified_model(self) -> None:
        """Make `marker_path` non-empty, unless the script has returned and its directory is deleted."""
        if self.marker_path.parent.is_dir():
            self.marker_path.write_text("verified")


class SessionPatch(NamedTuple):
    """Wraps a function once its module is imported.

    The hook is imported at the first call. An import hook cannot import the runtime, since it may run while torch or
    the runtime itself is only partly imported.
    """

    module_name: str
    attribute_path: str
    hook: str
    """As `module:function` in this package. It receives the original function, then that function's arguments."""
    is_engine: bool = False
    """If set, `hook` does not call the original, and returns whether it has compiled a model. The call then starts
    again, so that it passes through the patch that `compile` installs around this one."""

    def install_patch(self, module: Any) -> None:
        owner_path, _, name = self.attribute_path.rpartition(".")
        owner = attrgetter(owner_path)(module) if owner_path else module
        original = getattr(owner, name)

        @functools.wraps(original)
        def call_hook(*args: Any, **kwargs: Any) -> Any:
            result = _import_hook(self.hook)(original, *args, **kwargs)
            if not self.is_engine:
                return result
            function = getattr(owner, name) if result else original
            return function(*args, **kwargs)

        setattr(owner, name, call_hook)


SESSION_PATCHES = (
    SessionPatch("torch", "optim.Optimizer.__init__", "hooks:intercept_optimizer_init"),
    SessionPatch("torch", "nn.parallel.DistributedDataParallel.__init__", "hooks:compile_for_ddp", is_engine=True),
    SessionPatch(
        "torch.distributed.fsdp", "FullyShardedDataParallel.__init__", "hooks:compile_for_fsdp1", is_engine=True
    ),
    SessionPatch("deepspeed", "DeepSpeedEngine.__init__", "hooks:compile_model_argument", is_engine=True),
    SessionPatch("accelerate.accelerator", "Accelerator.prepare", "hooks:compile_for_prepare", is_engine=True),
    SessionPatch("accelerate.accelerator", "Accelerator.prepare_model", "hooks:compile_model_argument", is_engine=True),
    SessionPatch("transformers.trainer", "Trainer.__init__", "hooks:intercept_trainer_init"),
    SessionPatch("transformers.trainer", "Trainer.train", "hooks:intercept_trainer_train"),
    SessionPatch("multiprocessing.spawn", "get_preparation_data", "session:intercept_preparation_data"),
    *(
        SessionPatch(f"{package}.strategies.launchers.subprocess_script", function, "session:intercept_rank_command")
        for package in ("lightning.fabric", "lightning_fabric")
        for function in ("_basic_subprocess_cmd", "_hydra_subprocess_cmd")
    ),
)

_session: Session | None = None


def start_session(
    policy: Policy,
    policy_argument: str,
    marker_path: Path,
    report_plan: Callable[["Plan"], None],
    should_verify: bool = False,
) -> None:
    """Compile each model that this process trains from now on. The arguments are the fields of `Session`."""
    global _session
    is_first_session = _session is None
    _session = Session(policy, policy_argument, marker_path, report_plan, should_verify)
    if not is_first_session:
        return
    wrapt.register_post_import_hook(_register_backward_check, "torch")
    for patch in SESSION_PATCHES:
        wrapt.register_post_import_hook(patch.install_patch, patch.module_name)


def get_session() -> Session:
    assert _session is not None
    return _session


def intercept_preparation_data(get_data: Callable[..., dict[str, Any]], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Add the session to the data that `multiprocessing` unpickles in a new process before it imports the script."""
    return get_data(*args, **kwargs) | {"fp8plan_session": get_session()}


def intercept_rank_command(get_command: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Insert `fp8plan run` into the command with which Lightning starts the script again for another rank."""
    result = get_command(*args, **kwargs)
    command = result[0] if isinstance(result, tuple) else result  # Hydra's variant also returns a working directory
    options = ["--verify"] if get_session().should_verify else []
    command[1:1] = ["-m", "fp8plan", "run", "--policy", get_session().policy_argument, *options]
    return result


def _import_hook(name: str) -> Callable[..., Any]:
    return pkgutil.resolve_name(f"{__package__}.{name}")


def _register_backward_check(torch: Any) -> None:
    """Run `check_first_backward` before the first call of `Tensor.backward`, and then remove this patch."""
    backward = torch.Tensor.backward

    @functools.wraps(backward)
    def call_backward(*args: Any, **kwargs: Any) -> Any:
        if torch.Tensor.backward is call_backward:
            torch.Tensor.backward = backward
            _import_hook("hooks:check_first_backward")()
        return backward(*args, **kwargs)

    torch.Tensor.backward = call_backward
