# The widths of MS-AMP's O2 state: a 16-bit master, 8-bit gradients and momentum, a 16-bit variance.
# Its 16-bit formats are fp16 with a scale; ours are bf16, rounded stochastically.
extends: o2
defaults:
  master: 16
  variance: bf16
