"""The process that `fp8plan launch` starts on each rank. It runs the user's script, which must compile a model.

Usage: python -m fp8plan.cli.launch_worker {file,module} SCRIPT [ARGUMENTS...]
"""

import runpy
import sys
from pathlib import Path

from fp8plan.runtime.integrations.accelerate import require_compiled_model
from fp8plan.runtime.patches import install_patches

if __name__ == "__main__":
    require_compiled_model()
    install_patches()
    script_kind, script, *script_args = sys.argv[1:]
    sys.argv = [script, *script_args]
    if script_kind == "module":
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(script).resolve().parent)
        runpy.run_path(script, run_name="__main__")
