# DeepSeek-V3's recipe: E4M3 throughout, a scale for each 1x128 block of an activation or gradient and
# each 128x128 block of a weight, 32-bit master weights and bf16 moments. 10 bytes/param.
extends: bf16
defaults:
  matmul: {output: fp8, grad_input: fp8, grad_weight: fp8, scaling: block}
  saved: fp8
  momentum: bf16
  variance: bf16
