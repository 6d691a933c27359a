"""Captures and replays CUDA graphs of compiled blocks, or of the full model.

torch has two implementations of its own, and neither fits:

- `torch.cuda.make_graphed_callables` needs sample arguments in advance, and assumes that parameters never move.
  FSDP and ZeRO-3 gather a block's weights to a new address for each forward and each backward. It also has no guards,
  and returns outputs and gradients that the next replay overwrites, even if the script still holds them.
- Inductor's CUDA graph trees (`mode="reduce-overhead"`) record a graph again whenever a parameter's address changes,
  and invalidate the previous step's outputs. They cover only compiled regions, so not the embedding, head and loss.

Both return each gradient through autograd, which `grad_writer` avoids because it takes the host too long.
"""
