"""Every kernel compiles within the shared memory of each GPU architecture that it may run on."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fp8plan import kernels

HOPPER_KERNELS = {"block_mask_kernel", "band_mask_kernel", "output_kernel", "query_kernel", "key_kernel"}
"""`replace_masked_sdpa` and packed blocks select these only on Hopper."""
FP8_MATMUL_KERNELS = {
    "sample_kernel",
    "tensorwise_kernel",
    "rowwise_blockwise_kernel",
    "_grouped_kernel",
    "_quantize_rows_kernel",
}
"""Only a plan with FP8 matmuls launches these."""


def list_kernel_names():
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    return set(re.findall(r"^@triton\.jit.*\ndef (\w+_kernel)\(", sources, re.MULTILINE))


@pytest.mark.full
@pytest.mark.parametrize(
    ("architecture", "limit_kib", "unused_kernels"),
    [
        pytest.param(80, 163, HOPPER_KERNELS | FP8_MATMUL_KERNELS, id="sm_80"),
        pytest.param(89, 99, HOPPER_KERNELS, id="sm_89"),
        pytest.param(90, 227, set(), id="sm_90"),
        pytest.param(100, 227, HOPPER_KERNELS, id="sm_100"),
        pytest.param(120, 99, HOPPER_KERNELS, id="sm_120"),
    ],
)
def test_kernels_fit_shared_memory(request, architecture, limit_kib, unused_kernels):
    pytest.importorskip("triton")
    limit_bytes = limit_kib * 2**10
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.shared_memory", str(architecture), str(limit_bytes)]
    report = subprocess.check_output(command, env=environment, cwd=request.config.rootpath, text=True)
    records = [json.loads(line) for line in report.splitlines()]
    assert {record["kernel"] for record in records} == list_kernel_names() - unused_kernels
    assert [record for record in records if record["shared_bytes"] > limit_bytes] == []
