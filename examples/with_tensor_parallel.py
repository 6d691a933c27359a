"""torchrun --nproc-per-node 2 examples/with_tensor_parallel.py"""

from sharded import DEVICE, build_compiled_model, init_distributed, print_report, train_model
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

init_distributed()
model = build_compiled_model()
mesh = init_device_mesh(DEVICE, (distributed.get_world_size(),))
styles = {name: ColwiseParallel() for name in ("query", "key", "value", "gate", "up")}
styles |= {name: RowwiseParallel() for name in ("out", "down")}
for block in model.blocks:
    parallelize_module(block, mesh, styles)
losses = train_model(model, data_seed=0)  # all ranks process the same batch
print_report(model, losses)
distributed.destroy_process_group()
