"""torchrun --nproc-per-node 2 examples/with_deepspeed.py [STAGE]"""

import sys

import deepspeed
from sharded import BATCH_SIZE, LEARNING_RATE, build_compiled_model, init_distributed, iter_losses, print_report
from torch import distributed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU, building this op would take a minute
stage = int(sys.argv[1]) if len(sys.argv) > 1 else 3
config = {
    "train_micro_batch_size_per_gpu": BATCH_SIZE,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE}},
    "zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000_000},
}

init_distributed()
engine, *_ = deepspeed.initialize(model=build_compiled_model(), config=config)
losses = []
for loss in iter_losses(engine, data_seed=distributed.get_rank()):
    engine.backward(loss)
    engine.step()
    losses.append(loss.detach())
print_report(engine, losses)
distributed.destroy_process_group()
