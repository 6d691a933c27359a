# o2, with the output head, the MLP's intermediate activations and frozen weights in FP8.
extends: o2
sensitive: [router, adapter]
defaults:
  saved: fp8_inner
  weight: fp8
