# FP8 matmuls, activations, gradients and collectives, with 32-bit optimizer state. 13 bytes/param.
extends: bf16
defaults:
  matmul: fp8
  saved: fp8
  grad: fp8
  reduce: fp8
  gather: fp8
