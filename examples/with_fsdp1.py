"""torchrun --nproc-per-node 2 examples/with_fsdp1.py"""

from model import Block
from sharded import build_compiled_model, init_distributed, print_report, train_model
from torch import distributed
from torch.distributed.fsdp import FullyShardedDataParallel, wrap

init_distributed()
model = build_compiled_model()
wrap_policy = wrap.ModuleWrapPolicy({Block})
model = FullyShardedDataParallel(model, auto_wrap_policy=wrap_policy, device_id=model.head.weight.device)
losses = train_model(model, data_seed=distributed.get_rank())
print_report(model, losses)
distributed.destroy_process_group()
