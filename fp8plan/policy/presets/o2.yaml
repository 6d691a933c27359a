# o1, with 24-bit master weights and 8-bit moments. 6 bytes/param, plus scales.
extends: o1
defaults:
  master: 24
  momentum: fp8
  variance: fp8
