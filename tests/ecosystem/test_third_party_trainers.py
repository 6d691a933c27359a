"""Other projects' training commands, with their code unchanged."""

import json
import re
import subprocess
import sys
import tarfile

import pytest
import yaml

pytestmark = [pytest.mark.full, pytest.mark.parametrize("rank_count", [1, 2])]
LLAMA_FACTORY = "llamafactory==0.9.5"
TEXTS = [f"{number} plus one is {number + 1}, and {number} minus one is {number - 1}." for number in range(64)]


def write_json_lines(path, rows):
    path.parent.mkdir(parents=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def read_losses(checkpoint_directory):
    history = json.loads((checkpoint_directory / "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


@pytest.mark.parametrize("script", ["sft", "dpo"])
def test_run_trains_a_trl_script_from_a_yaml_file(run_trainer, model_directory, tmp_path, script, rank_count):
    if script == "sft":
        rows = [{"text": text} for text in TEXTS]
    else:
        rows = [{"prompt": text, "chosen": " That is right.", "rejected": " No, wrong."} for text in TEXTS]
    write_json_lines(tmp_path / "data/train.jsonl", rows)
    config = {
        "model_name_or_path": str(model_directory),
        "dataset_name": "data",
        "output_dir": "out",
        "per_device_train_batch_size": 2,
        "max_steps": 4,
        "learning_rate": 2e-3,
        "logging_steps": 1,
        "use_cpu": True,
        "report_to": "none",
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))

    run_trainer(rank_count, f"trl.scripts.{script}", "--config", "config.yaml", fp8_matmul_count=14)

    losses = read_losses(tmp_path / "out/checkpoint-4")
    assert losses[-1] < losses[0]
    assert script == "sft" or losses[0] == pytest.approx(0.6931, abs=1e-3)


@pytest.fixture(scope="module")
def llama_factory(install_packages, tmp_path_factory):
    """The directories of LLaMA-Factory's packages and of its source distribution, which has the example configs."""
    package_directory = install_packages(
        LLAMA_FACTORY,
        *("transformers==5.6.0", "tokenizers==0.22.2", "trl==0.24.0", "peft==0.18.1", "accelerate==1.11.0"),
        *("datasets==4.0.0", "omegaconf", "antlr4-python3-runtime==4.9.3", "torchao==0.15.0"),
    )
    # Only audio datasets use it, and PyPI's build needs CUDA.
    (package_directory / "torchaudio.py").touch()
    directory = tmp_path_factory.mktemp("source")
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "llamafactory"]
    subprocess.run([*pip, "--dest", directory, LLAMA_FACTORY], check=True)
    with tarfile.open(next(directory.glob("*.tar.gz"))) as archive:
        archive.extractall(directory, filter="data")
    return package_directory, next(directory.glob("*/examples")).parent


def test_run_trains_an_example_config_of_llama_factory(
    run_trainer, llama_factory, model_directory, tmp_path, rank_count
):
    package_directory, source_directory = llama_factory
    overrides = {
        "model_name_or_path": model_directory,
        "dataset_dir": source_directory / "data",
        "output_dir": "out",
        "cutoff_len": 64,
        "max_samples": 16,
        "max_steps": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.02,
        "logging_steps": 1,
        "preprocessing_num_workers": "null",
        "dataloader_num_workers": 0,
        "plot_loss": "false",
        "use_cpu": "true",
    }
    run_trainer(
        rank_count,
        "llamafactory.launcher",
        source_directory / "examples/train_lora/qwen3_lora_sft.yaml",
        *(f"{key}={value}" for key, value in overrides.items()),
        fp8_matmul_count=14,
        package_directory=package_directory,
    )
    losses = read_losses(tmp_path / "out")
    assert losses[-1] < losses[0]


@pytest.fixture(scope="module")
def torchtitan_directory(install_packages):
    return install_packages(
        *("torchtitan==0.3.0", "spmd_types==0.2.3", "torch_checkpointing==0.1.1", "torchdata==0.11.0"),
        *("tyro", "docstring_parser", "typeguard", "tensorboard", "absl-py", "protobuf"),
    )


def test_converter_trains_saves_and_resumes_torchtitan(
    run_trainer, torchtitan_directory, model_directory, tmp_path, rank_count
):
    write_json_lines(tmp_path / "data/train.jsonl", [{"text": text} for text in TEXTS])
    arguments = [
        *("--module", "tests.ecosystem.torchtitan_config", "--config", "create_config"),
        *("--hf-assets-path", model_directory, "--dataloader.dataset-path", "data", "--debug.seed", 0),
        *("--training.steps", 4, "--training.local-batch-size", 1, "--training.seq-len", 32),
        *("--checkpoint.enable", "--checkpoint.interval", 2),
    ]
    options = {"fp8_matmul_count": 30, "package_directory": torchtitan_directory, "use_torchrun": True}
    outputs = [
        run_trainer(rank_count, "torchtitan.train", *arguments, *extra_arguments, **options)
        for extra_arguments in ([], ["--checkpoint.load-step", 2])
    ]
    losses, resumed_losses = (
        {int(step): float(loss) for step, loss in re.findall(r"step: +(\d+)\D+?loss: +([\d.]+)", output)}
        for output in (re.sub(r"\x1b\[[\d;]*m", "", output) for output in outputs)
    )
    assert losses[4] < losses[1]
    assert resumed_losses == {step: losses[step] for step in (3, 4)}
