"""torchrun --nproc-per-node 2 examples/with_fsdp2.py"""

from sharded import build_compiled_model, init_distributed, print_report, train_model
from torch import distributed
from torch.distributed.fsdp import fully_shard

init_distributed()
model = build_compiled_model()
for module in (*model.blocks, model):
    fully_shard(module)
losses = train_model(model, data_seed=distributed.get_rank())
print_report(model, losses)
distributed.destroy_process_group()
