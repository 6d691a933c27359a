"""torchrun --nproc-per-node 2 examples/with_ddp.py"""

from sharded import build_compiled_model, init_distributed, print_report, train_model
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

init_distributed()
model = DistributedDataParallel(build_compiled_model())
losses = train_model(model, data_seed=distributed.get_rank())
print_report(model, losses)
distributed.destroy_process_group()
