import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

from tests.support import build_llama

ROOT = Path(__file__).parents[2]
OFFLINE_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "WANDB_MODE": "disabled",
}


@pytest.fixture(scope="session")
def install_packages(tmp_path_factory):
    """A function that installs packages into a new directory, for a trainer whose pins conflict with the `dev` extra.

    The list is complete: the trainer's other dependencies are those of the test environment, or are never imported.
    """

    def install_requirements(*requirements):
        directory = tmp_path_factory.mktemp("site-packages")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", directory, *requirements], check=True)
        return directory

    return install_requirements


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """A small Llama with a byte-level tokenizer."""
    directory = tmp_path_factory.mktemp("model")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<|im_start|>", eos_token="<|im_end|>", pad_token="<|pad|>"
    )
    tokenizer.save_pretrained(directory)
    build_llama(vocab_size=len(tokenizer)).save_pretrained(directory)
    return directory


@pytest.fixture
def run_trainer(tmp_path):
    """A function that runs a module under `fp8plan run --verify` in `tmp_path`, on CPU ranks. It returns the output."""
    (tmp_path / "always.yaml").write_text("extends: o2\nfp8_when: always\n")

    def run_module(rank_count, module, *arguments, fp8_matmul_count, package_directory=None, use_torchrun=False):
        environment = os.environ | OFFLINE_ENVIRONMENT | {"HF_HOME": str(tmp_path / "cache")}
        environment |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [package_directory, ROOT])))
        command = [sys.executable]
        if rank_count > 1 or use_torchrun:
            command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            command += [f"--nproc-per-node={rank_count}"]
        command += ["-m", "fp8plan", "run", "--policy", "always.yaml", "--verify", "-m", module, *map(str, arguments)]
        process = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=tmp_path, env=environment
        )
        assert process.returncode == 0, process.stdout
        assert process.stdout.count(f"fp8plan: as planned: {fp8_matmul_count} matmuls ran in FP8") == rank_count
        assert process.stdout.count(" were sent") == (rank_count if rank_count > 1 else 0)
        assert "Fp8PlanWarning" not in process.stdout
        return process.stdout

    return run_module
