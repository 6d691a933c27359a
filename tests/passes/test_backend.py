"""The Dynamo backend: when it runs, what it logs, and Inductor's cache key."""

import logging
import re
import shutil
from pathlib import Path

import torch

import fp8plan
from fp8plan.kernels.matmul import SCALED_MM_OP
from fp8plan.passes import backend, pipeline
from tests.passes.support import find_calls
from tests.support import build_llama, make_batch, make_fp8_policy


def test_blocks_run_fp8_beyond_the_recompile_limit(monkeypatch, graphs):
    monkeypatch.setattr("fp8plan.runtime.compat.dynamo._BLOCK_SETTINGS", {"recompile_limit": 0})
    model = fp8plan.compile(build_llama(), make_fp8_policy())
    model(**make_batch()).loss.backward()
    assert not graphs
    assert fp8plan.verify(model).fp8_matmuls == 14
    torch.compiler.reset()


def test_passes_run_inside_an_outer_torch_compile(graphs):
    model = torch.compile(fp8plan.compile(build_llama(), make_fp8_policy()), backend="eager")
    model(**make_batch()).loss.backward()
    assert len(find_calls(graphs[0], SCALED_MM_OP)) == 4
    assert fp8plan.verify(model).fp8_matmuls == 14


def test_compile_graph_logs_each_pass_with_its_duration(caplog):
    torch.compiler.reset()
    compiled_function = torch.compile(lambda x: x.sin().sum(), backend=backend.compile_graph)
    with caplog.at_level(logging.DEBUG, logger=backend.__name__):
        compiled_function(torch.ones(4, requires_grad=True)).backward()
    logged_names = re.findall(r"pass (\w+) \(stage \w+\) took \d+\.\d ms", caplog.text)
    forward_passes = (*pipeline.PRE_GRAD_PASSES, *pipeline.JOINT_PASSES, *pipeline.POST_GRAD_PASSES)
    assert logged_names == [graph_pass.__name__ for graph_pass in (*forward_passes, *pipeline.POST_GRAD_PASSES)]


def test_source_digest_covers_every_file_of_kernels_ops_and_passes(tmp_path):
    package_directory = Path(fp8plan.__file__).parent
    shutil.copy(package_directory / "formats.py", tmp_path)
    for name in ("kernels", "ops", "passes"):
        shutil.copytree(package_directory / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    compute_digest = backend._compute_source_digest.__wrapped__  # without the cache
    assert backend._PassDriver("joint", (), backend._apply_pass).uuid() == compute_digest(tmp_path)

    for name in ("kernels", "ops", "passes"):
        subpackage_directory = tmp_path / name / "subpackage"
        subpackage_directory.mkdir()
        (subpackage_directory / "module.py").touch()
    for path in tmp_path.rglob("*.py"):
        previous_digest = compute_digest(tmp_path)
        path.write_bytes(path.read_bytes() + b"# modified\n")
        assert compute_digest(tmp_path) != previous_digest, f"{path.relative_to(tmp_path)} is not in the digest"
