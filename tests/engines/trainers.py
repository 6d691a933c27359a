"""A training loop for each engine, written as its users write it. Nothing here calls fp8plan."""

import contextlib
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel

from tests.support import make_batch

LEARNING_RATE = 1e-3
MAX_GRAD_NORM = 1.0
MICRO_BATCH_COUNT = 2
GLOBAL_BATCH_SIZE = 12
SEQUENCE_LENGTH = 36


class StepResult(NamedTuple):
    loss: float
    """The mean over this rank's micro-batches."""
    grad_norm: float
    """The norm of the gradient over all ranks, before clipping."""


def get_blocks(model):
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def get_blocks_embedding_and_head(model):
    return [*get_blocks(model), model.model.embed_tokens, model.lm_head]


def create_param_groups(model):
    """Return two parameter groups, with no weight decay for the norms, or a list of parameters if there is no norm."""
    decayed = [parameter for name, parameter in model.named_parameters() if "norm" not in name]
    undecayed = [parameter for name, parameter in model.named_parameters() if "norm" in name]
    if not undecayed:
        return decayed
    return [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]


@cache
def get_device_mesh(device, *shape, names=None):
    return init_device_mesh(device, shape, mesh_dim_names=names)


def get_full_tensor(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def copy_to_cpu(state_dict):
    return {name: value.to("cpu", copy=True) for name, value in state_dict.items()}


class SingleProcessTrainer:
    """Trains on the global batch in one process. Each subclass overrides what its engine does differently."""

    def __init__(self, model, device, batch_size=GLOBAL_BATCH_SIZE, **options):
        self.model = model
        self.wrapped_model = model
        self.device = device
        self.batch_size = batch_size
        self.data_rank = 0
        self.data_world_size = 1
        self.wrap_model(**options)
        self.optimizer = self.create_optimizer()

    def wrap_model(self):
        pass

    def create_optimizer(self):
        return torch.optim.AdamW(create_param_groups(self.wrapped_model), LEARNING_RATE)

    def shard_data(self):
        """Give each rank its own part of every micro-batch."""
        self.data_rank = distributed.get_rank()
        self.data_world_size = distributed.get_world_size()

    def compute_loss(self, input_ids):
        return self.wrapped_model(input_ids=input_ids, labels=input_ids).loss

    def disable_grad_sync(self):
        return contextlib.nullcontext()

    def run_backward(self, loss):
        (loss / MICRO_BATCH_COUNT).backward()

    def clip_grads(self):
        return nn.utils.clip_grad_norm_(self.wrapped_model.parameters(), MAX_GRAD_NORM)

    def update_weights(self):
        """Clip the gradients and step the optimizer. Return the gradient norm."""
        grad_norm = self.clip_grads()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return grad_norm

    def run_step(self, step):
        """Accumulate gradients over the micro-batches of batch number `step`, and update the weights."""
        input_ids = make_batch(step, (self.batch_size, SEQUENCE_LENGTH), self.device)["input_ids"]
        mean_loss = 0.0
        for index, micro_batch in enumerate(input_ids.chunk(MICRO_BATCH_COUNT)):
            is_last = index == MICRO_BATCH_COUNT - 1
            with contextlib.nullcontext() if is_last else self.disable_grad_sync():
                loss = self.compute_loss(micro_batch.chunk(self.data_world_size)[self.data_rank])
                self.run_backward(loss)
            mean_loss += loss.item() / MICRO_BATCH_COUNT
        return StepResult(mean_loss, float(get_full_tensor(self.update_weights())))

    def run_steps(self, step_count):
        return [self.run_step(step) for step in range(step_count)]

    def gather_weights(self):
        """Return a copy of the unsharded state dict."""
        return copy_to_cpu(self.model.state_dict())

    def get_replicated_tensors(self):
        """Return the tensors that must be bitwise equal on all ranks."""
        return list(self.gather_weights().values())

    def save_checkpoint(self, path):
        dcp.save(self._get_checkpoint_state(), checkpoint_id=path, no_dist=type(self) is SingleProcessTrainer)

    def load_checkpoint(self, path):
        state = self._get_checkpoint_state()
        dcp.load(state, checkpoint_id=path, no_dist=type(self) is SingleProcessTrainer)
        set_state_dict(
            self.wrapped_model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    def _get_checkpoint_state(self):
        model_state, optimizer_state = get_state_dict(self.wrapped_model, self.optimizer)
        return {"model": model_state, "optimizer": optimizer_state}


class DdpTrainer(SingleProcessTrainer):
    def wrap_model(self, **options):
        self.shard_data()
        self.wrapped_model = DistributedDataParallel(self.model, bucket_cap_mb=0.05, **options)

    def disable_grad_sync(self):
        return self.wrapped_model.no_sync()


class ReplicateTrainer(SingleProcessTrainer):
    def wrap_model(self):
        self.shard_data()
        replicate(self.model)


class ZeroRedundancyTrainer(DdpTrainer):
    def create_optimizer(self):
        return ZeroRedundancyOptimizer(create_param_groups(self.model), torch.optim.AdamW, lr=LEARNING_RATE)

    def save_checkpoint(self, path):
        self.optimizer.consolidate_state_dict()
        if self.data_rank == 0:
            torch.save((self.model.state_dict(), self.optimizer.state_dict()), f"{path}.pt")
        distributed.barrier()

    def load_checkpoint(self, path):
        model_state, optimizer_state = torch.load(f"{path}.pt")
        self.model.load_state_dict(model_state)
        self.optimizer.load_state_dict(optimizer_state)


class Fsdp2Trainer(SingleProcessTrainer):
    is_hybrid = False

    def wrap_model(self, get_units=get_blocks, replica_count=1, **options):
        self.shard_data()
        shard_count = self.data_world_size // replica_count
        self.is_hybrid = replica_count > 1 and shard_count > 1
        if replica_count > 1:
            mesh = get_device_mesh(self.device, replica_count, shard_count, names=("replicate", "shard"))
        else:
            mesh = get_device_mesh(self.device, shard_count)
        self.shard_modules(get_units(self.model), mesh=mesh, **options)

    def shard_modules(self, units, **options):
        for module in (*units, self.model):
            fsdp.fully_shard(module, **options)

    @contextlib.contextmanager
    def disable_grad_sync(self):
        if self.is_hybrid:  # reduce-scatter each micro-batch, and all-reduce only after the last
            self.model.set_requires_all_reduce(False)
        else:
            self.model.set_requires_gradient_sync(False)
        yield
        self.model.set_requires_gradient_sync(True)

    def gather_weights(self):
        return copy_to_cpu(get_model_state_dict(self.wrapped_model, options=StateDictOptions(full_state_dict=True)))


class Fsdp1Trainer(SingleProcessTrainer):
    def wrap_model(self, use_orig_params=True, is_hybrid=False, **options):
        self.shard_data()
        if is_hybrid:
            mesh = get_device_mesh(self.device, 2, self.data_world_size // 2, names=("replicate", "shard"))
            options["sharding_strategy"] = fsdp.ShardingStrategy.HYBRID_SHARD
            options["process_group"] = (mesh.get_group("shard"), mesh.get_group("replicate"))
        policy = fsdp.wrap.ModuleWrapPolicy({type(block) for block in get_blocks(self.model)})
        device = torch.device("cuda", 0) if self.device == "cuda" else torch.device("cpu")
        self.wrapped_model = fsdp.FullyShardedDataParallel(
            self.model, auto_wrap_policy=policy, device_id=device, use_orig_params=use_orig_params, **options
        )

    def disable_grad_sync(self):
        return self.wrapped_model.no_sync()

    def clip_grads(self):
        return self.wrapped_model.clip_grad_norm_(MAX_GRAD_NORM)

    def save_checkpoint(self, path):
        # On a CPU, FSDP1's offloading makes no copy, so every moment would alias the last one gathered.
        optimizer_config = fsdp.FullOptimStateDictConfig(offload_to_cpu=self.device == "cuda")
        model = self.wrapped_model
        model.set_state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, None, optimizer_config)
        model_state = model.state_dict()
        optimizer_state = fsdp.FullyShardedDataParallel.optim_state_dict(model, self.optimizer)
        if self.data_rank == 0:
            torch.save((model_state, optimizer_state), f"{path}.pt")
        distributed.barrier()

    def load_checkpoint(self, path):
        model_state, optimizer_state = torch.load(f"{path}.pt")
        model = self.wrapped_model
        model.load_state_dict(model_state)
        local_state = fsdp.FullyShardedDataParallel.optim_state_dict_to_load(model, self.optimizer, optimizer_state)
        self.optimizer.load_state_dict(local_state)

    def gather_weights(self):
        return copy_to_cpu(self.wrapped_model.state_dict())


class TensorParallelTrainer(Fsdp2Trainer):
    """Splits a Llama over two ranks. With more ranks, FSDP2 shards it further."""

    def wrap_model(self, is_sequence_parallel, **options):
        torch.compiler.reset()  # Dynamo would otherwise apply to DTensors the dynamic shapes of earlier tests
        self.data_world_size = distributed.get_world_size() // 2
        mesh = get_device_mesh(self.device, self.data_world_size, 2, names=("data", "tensor"))
        self.data_rank = mesh["data"].get_local_rank()
        blocks = get_blocks(self.model)

        residual_layout = Shard(1) if is_sequence_parallel else Replicate()
        block_styles = {}
        for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
            block_styles[name] = parallel.ColwiseParallel()
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            block_styles[name] = parallel.RowwiseParallel(output_layouts=residual_layout)
        root_styles = {
            "lm_head": parallel.ColwiseParallel(input_layouts=residual_layout, output_layouts=Replicate()),
            "model.embed_tokens": parallel.RowwiseParallel(input_layouts=Replicate()),
        }
        if is_sequence_parallel:
            block_styles |= {
                "self_attn": parallel.PrepareModuleInput(
                    input_kwarg_layouts={"hidden_states": residual_layout},
                    desired_input_kwarg_layouts={"hidden_states": Replicate()},
                ),
                "mlp": parallel.PrepareModuleInput(input_layouts=residual_layout, desired_input_layouts=Replicate()),
                "input_layernorm": parallel.SequenceParallel(),
                "post_attention_layernorm": parallel.SequenceParallel(),
            }
            root_styles["model.norm"] = parallel.SequenceParallel()
            split_sequence = parallel.PrepareModuleInput(
                input_layouts=Replicate(), desired_input_layouts=residual_layout, use_local_output=True
            )
            parallel.parallelize_module(blocks[0], mesh["tensor"], split_sequence)
        for block in blocks:
            parallel.parallelize_module(block, mesh["tensor"], block_styles, **options)
        parallel.parallelize_module(self.model, mesh["tensor"], root_styles)
        if self.data_world_size > 1:
            self.shard_modules(blocks, mesh=mesh["data"])

    def disable_grad_sync(self):
        return super().disable_grad_sync() if self.data_world_size > 1 else contextlib.nullcontext()

    def clip_grads(self):
        """Clip by hand, since `clip_grad_norm_` rejects a mix of DTensors and other tensors."""
        grads = [parameter.grad for parameter in self.model.parameters()]
        norms = [torch.linalg.vector_norm(grad, dtype=torch.float32) for grad in grads]
        total_norm = torch.stack([get_full_tensor(norm) for norm in norms]).norm()
        for grad in grads:
            grad.mul_(min(MAX_GRAD_NORM / total_norm.item(), 1.0))
        return total_norm


def import_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # building this op would take a minute
    deepspeed.init_distributed(distributed.get_backend())
    return deepspeed


def create_deepspeed_config(stage, zero_options=(), **overrides):
    return {
        "train_batch_size": GLOBAL_BATCH_SIZE,
        "gradient_accumulation_steps": MICRO_BATCH_COUNT,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": True},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 20_000,
            "stage3_param_persistence_threshold": 3000,
            "overlap_comm": True,
            **dict(zero_options),
        },
        **overrides,
    }


class DeepSpeedTrainer(SingleProcessTrainer):
    def wrap_model(self, stage, create_client_optimizer=torch.optim.AdamW, **config_overrides):
        self.shard_data()
        optimizer = None
        if "optimizer" not in config_overrides:
            optimizer = create_client_optimizer(create_param_groups(self.model), LEARNING_RATE)
        config = create_deepspeed_config(stage, **config_overrides)
        self.wrapped_model, *_ = import_deepspeed().initialize(model=self.model, optimizer=optimizer, config=config)

    def create_optimizer(self):
        return self.wrapped_model.basic_optimizer

    def run_backward(self, loss):
        self.wrapped_model.backward(loss)
        self.wrapped_model.step()  # updates the weights after the last micro-batch

    def update_weights(self):
        return self.wrapped_model.get_global_grad_norm()

    def save_checkpoint(self, path):
        self.wrapped_model.save_checkpoint(path)

    def load_checkpoint(self, path):
        loaded_path, _ = self.wrapped_model.load_checkpoint(path)
        assert loaded_path

    def gather_weights(self):
        if self.wrapped_model.zero_optimization_stage() < 3:
            return super().gather_weights()
        with import_deepspeed().zero.GatheredParameters(self.model.parameters()):
            return super().gather_weights()

    def get_replicated_tensors(self):
        unsharded_parameters = [parameter for parameter in self.model.parameters() if not hasattr(parameter, "ds_id")]
        return [parameter.detach().to("cpu", copy=True) for parameter in unsharded_parameters]


TRAINERS = {
    "single": SingleProcessTrainer,
    "ddp": DdpTrainer,
    "replicate": ReplicateTrainer,
    "ddp+zro": ZeroRedundancyTrainer,
    "fsdp1": Fsdp1Trainer,
    "fsdp2": Fsdp2Trainer,
    "hsdp": partial(Fsdp2Trainer, replica_count=2),
    "tp": partial(TensorParallelTrainer, is_sequence_parallel=False),
    "sp": partial(TensorParallelTrainer, is_sequence_parallel=True),
    "zero0": partial(DeepSpeedTrainer, stage=0),
    "zero1": partial(DeepSpeedTrainer, stage=1),
    "zero2": partial(DeepSpeedTrainer, stage=2),
    "zero3": partial(DeepSpeedTrainer, stage=3),
}
