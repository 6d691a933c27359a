"""The newest tested release of each dependency whose private APIs fp8plan uses."""

import re
from functools import cache
from importlib import metadata

from fp8plan.errors import warn_user

NEWEST_TESTED = {"torch": (2, 14), "triton": (3, 8), "deepspeed": (0, 20)}
"""The major and minor version of each package. `.ci/run versions` tests them."""


@cache
def warn_if_untested(package: str) -> None:
    """Warn once if the installed release of `package` is newer than `NEWEST_TESTED[package]`.

    A subpackage calls this when it is imported, so the warning precedes any failure of a private API.
    """
    try:
        installed = metadata.version(package)
    except metadata.PackageNotFoundError:  # a CPU build of torch comes without Triton
        return
    major, minor = NEWEST_TESTED[package]
    release = tuple(int(number) for number in re.findall(r"\d+", installed)[:2])
    if release > (major, minor):
        warn_user(
            f"{package} {installed} is newer than {major}.{minor}, the newest release that fp8plan is tested with\n"
            f"  fp8plan uses private APIs of {package}. If it fails, upgrade fp8plan or install "
            f'"{package}<{major}.{minor + 1}".'
        )
