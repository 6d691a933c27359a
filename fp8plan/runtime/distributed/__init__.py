"""Runs a plan under DDP, FSDP and DeepSpeed, which fp8plan calls engines.

Each engine has a subclass of `base.Engine`, and its private names are used only beside that subclass.
`collectives` has the quantized all-gather, reduce-scatter and all-reduce that all of them share.
"""
