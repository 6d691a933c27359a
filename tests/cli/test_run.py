"""`fp8plan run` and `fp8plan launch --policy`, on scripts that do not compile their model."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

ROOT = Path(__file__).parents[2]
RUN = ("-m", "fp8plan", "run", "--policy", "always.yaml")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
SUMMARY = "of matmul FLOPs run in FP8"
PRELUDE = """
import copy, os, sys
assert "torch" not in sys.modules
from fp8plan import verify
import torch
from tests.support import build_llama, make_batch, train_steps

def print_result(model, *other_models):
    for other_model in other_models:
        assert not any("_fp8plan" in vars(module) for module in other_model.modules())
    sys.stdout.write(f"fp8_matmuls={verify(model).fp8_matmuls}\\n")

ROWS = [{key: value[0] for key, value in make_batch(step).items()} for step in range(8)]
"""


@pytest.fixture
def run_python(tmp_path):
    """A function that writes `source` to `scripts/train.py`, and runs Python with `arguments` beside `scripts`."""
    (tmp_path / "always.yaml").write_text("extends: o2\nfp8_when: always\n")
    (tmp_path / "scripts").mkdir()
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TORCHDYNAMO_DISABLE": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}

    def run_process(source, *arguments):
        (tmp_path / "scripts/train.py").write_text(source)
        command = [sys.executable, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=600)

    return run_process


@pytest.fixture
def assert_trains_in_fp8(run_python):
    def assert_script(source, launcher=RUN, rank_count=1, summary_count=1):
        process = run_python(PRELUDE + dedent(source), *launcher, "scripts/train.py")
        assert process.returncode == 0, process.stderr
        assert process.stdout.count("fp8_matmuls=14\n") == summary_count * rank_count
        assert process.stderr.count(SUMMARY) == summary_count
        assert "Fp8PlanWarning" not in process.stderr
        return process.stderr

    return assert_script


def test_run_compiles_only_the_trained_model_of_a_plain_loop(assert_trains_in_fp8):
    assert_trains_in_fp8("""
        teacher, model = build_llama(), build_llama()
        average = copy.deepcopy(model)
        teacher(**make_batch())
        losses = train_steps(model, torch.optim.AdamW(model.parameters(), 2e-3), [0, 0, 0])
        assert losses[-1] < losses[0]
        print_result(model, teacher, average)
    """)


@pytest.mark.full
@pytest.mark.parametrize("target", [("scripts/train.py",), ("-m", "scripts.train")], ids=["file", "module"])
def test_run_gives_the_script_the_state_that_python_does(run_python, target):
    source = """
import sys
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name, "torch" in sys.modules)
print(vars(sys.modules["__main__"]) is globals())
sys.exit(7)
"""
    arguments = (*target, "--policy", "x", "-m", "--", "--help")
    expected = run_python(source, *arguments)
    actual = run_python(source, *RUN, *arguments)
    assert actual.stdout == expected.stdout
    assert actual.returncode == expected.returncode == 7


@pytest.mark.full
@pytest.mark.parametrize("source", ["raise EOFError('no data')", "def broken(:"], ids=["exception", "syntax"])
def test_run_passes_the_traceback_through(run_python, source):
    expected = run_python(source, "scripts/train.py")
    actual = run_python(source, *RUN, "scripts/train.py")
    assert actual.stderr == expected.stderr
    assert actual.returncode == expected.returncode == 1


@pytest.mark.full
@pytest.mark.parametrize("source", ["pass", "raise SystemExit(0)"])
def test_run_rejects_a_script_without_a_model(run_python, source):
    process = run_python(source, *RUN, "scripts/train.py")
    assert process.returncode == 2
    assert "found no model to compile" in process.stderr


@pytest.mark.full
def test_run_stops_at_the_first_step_without_a_compiled_model(run_python):
    source = """
import torch
weight = torch.ones(4, 4, requires_grad=True)
weight.sum().backward()
torch.optim.AdamW([weight]).step()
print("stepped")
"""
    process = run_python(source, *RUN, "scripts/train.py")
    assert process.returncode == 1
    assert "`backward` is running, but `fp8plan run` has compiled no model" in process.stderr
    assert "AdamW is about to step" in process.stderr
    assert process.stdout == ""


@pytest.mark.full
def test_run_keeps_the_policy_of_a_script_that_compiles(assert_trains_in_fp8):
    assert_trains_in_fp8(
        """
        import fp8plan
        model = fp8plan.compile(build_llama(), "always.yaml")
        train_steps(model, torch.optim.AdamW(model.parameters()), 2)
        print_result(model)
        model = build_llama()
        optimizer = torch.optim.AdamW(model.parameters())
        train_steps(fp8plan.compile(model, "always.yaml"), optimizer, 2)
        print_result(model)
        """,
        launcher=("-m", "fp8plan", "run", "--policy", "bf16"),
        summary_count=2,
    )


@pytest.mark.full
def test_run_resumes_a_custom_model_with_compiled_blocks(run_python):
    source = """
import copy, os
del os.environ["TORCHDYNAMO_DISABLE"]
import fp8plan, torch
from tests.support import ResidualNet, is_bitwise_equal

def create_state():
    model = ResidualNet()
    return model, torch.optim.AdamW(model.parameters())

def train_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.linspace(-1, 1, 512).view(16, 32)).square().mean().backward()
    optimizer.step()

original, resumed = create_state(), create_state()
train_step(*original)
for source, target in zip(original, resumed):
    target.load_state_dict(copy.deepcopy(source.state_dict()))
train_step(*original)
train_step(*resumed)
assert all(map(is_bitwise_equal, resumed[0].state_dict().values(), original[0].state_dict().values()))
print(fp8plan.verify(resumed[0]).fp8_matmuls)
"""
    process = run_python(source, *RUN, "scripts/train.py")
    assert process.returncode == 0, process.stderr
    assert int(process.stdout) >= 6


@pytest.mark.full
def test_run_compiles_before_each_torch_engine_on_two_ranks(assert_trains_in_fp8):
    source = """
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
        torch.distributed.init_process_group("gloo")

        def shard_model(model):
            for module in (*model.model.layers, model):
                fully_shard(module)
            return model

        def wrap_in_fsdp1(model):
            return FullyShardedDataParallel(model, device_id=torch.device("cpu"))

        def train_model(wrap_model):
            model, teacher = build_llama(), build_llama().eval()
            wrapped_model = wrap_model(model)
            wrapped_teacher = wrap_model(teacher)
            train_steps(wrapped_model, torch.optim.AdamW(wrapped_model.parameters()), 2)
            print_result(wrapped_model, wrapped_teacher)

        for wrap_model in (torch.nn.parallel.DistributedDataParallel, shard_model, wrap_in_fsdp1):
            train_model(wrap_model)
        torch.distributed.destroy_process_group()
    """
    stderr = assert_trains_in_fp8(source, (*TORCHRUN, *RUN), rank_count=2, summary_count=3)
    assert stderr.count("on 2 GPUs") == 3


@pytest.mark.full
def test_run_compiles_before_deepspeed_on_two_ranks(assert_trains_in_fp8):
    pytest.importorskip("deepspeed")
    source = """
        import deepspeed
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # building this op would take a minute
        deepspeed.init_distributed("gloo")
        model = build_llama()
        config = {"train_micro_batch_size_per_gpu": 3, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}}
        engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
        engine.backward(engine(**make_batch()).loss)
        engine.step()
        print_result(engine)
    """
    assert_trains_in_fp8(source, (*TORCHRUN, *RUN), rank_count=2)


@pytest.mark.full
def test_run_compiles_the_model_of_trainer_and_trl(assert_trains_in_fp8):
    pytest.importorskip("trl")
    source = """
        import peft, transformers
        from tests.libraries.trl_trainers import PREFERENCES, SETTINGS, create_trainer, make_text, train_and_get_logs

        arguments = transformers.TrainingArguments("output", **SETTINGS | {"max_steps": 2})
        trainer = transformers.Trainer(args=arguments, train_dataset=ROWS, model_init=lambda: build_llama())
        trainer.train()
        print_result(trainer.model)

        texts = [{"text": make_text(row)} for row in range(4)]
        for peft_config in (None, peft.LoraConfig(task_type="CAUSAL_LM")):
            trainer = create_trainer("SFT", build_llama(), "output", texts, {"max_steps": 2}, peft_config=peft_config)
            trainer.train()
            print_result(trainer.model)

        trainer = create_trainer("DPO", build_llama(), "output", PREFERENCES, {"max_steps": 2}, ref_model=build_llama())
        assert train_and_get_logs(trainer)[0]["rewards/margins"] == 0
        print_result(trainer.model)
    """
    assert_trains_in_fp8(source, summary_count=4)


@pytest.mark.full
@pytest.mark.parametrize("rank_count", [1, 2])
def test_run_compiles_the_student_of_a_lightning_module(assert_trains_in_fp8, rank_count):
    pytest.importorskip("lightning")
    source = f"""
        import lightning

        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model, self.teacher = build_llama(), build_llama().eval()
                self.vae = build_llama().requires_grad_(False)

            def training_step(self, inputs):
                return self.model(**inputs).loss

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

            def on_train_end(self):
                print_result(self.model, self.teacher, self.vae)

        strategy = "auto" if {rank_count} == 1 else "ddp_find_unused_parameters_true"
        options = dict(accelerator="cpu", devices={rank_count}, strategy=strategy)
        trainer = lightning.Trainer(max_steps=2, barebones=True, **options)
        trainer.fit(Task(), torch.utils.data.DataLoader(ROWS, 2))
    """
    assert_trains_in_fp8(source, rank_count=rank_count)


@pytest.mark.full
def test_run_compiles_in_a_spawned_process(assert_trains_in_fp8):
    assert_trains_in_fp8("""
        def train_model(rank):
            model = build_llama()
            train_steps(model, torch.optim.AdamW(model.parameters()), 2)
            print_result(model)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train_model)
    """)


@pytest.mark.full
def test_launch_with_policy_compiles_the_prepared_model(assert_trains_in_fp8):
    source = """
        import accelerate
        accelerator = accelerate.Accelerator()
        model = accelerator.prepare(build_llama())
        teacher, optimizer = accelerator.prepare(build_llama(), torch.optim.AdamW(model.parameters()))
        train_steps(model, optimizer, 2)
        print_result(model, teacher)
    """
    assert_trains_in_fp8(
        source, ("-m", "fp8plan", "launch", "--cpu", "--mixed_precision", "fp8", "--policy", "always.yaml")
    )
