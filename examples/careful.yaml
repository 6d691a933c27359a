# o2 for examples/model.py, with more precision where a transformer tends to need it.
extends: o2
defaults:
  variance: bf16
rules:
  - match: "blocks.*.down" # its input has the largest outliers
    matmul: {scaling: row}
  - match: {block: [0, -1]}
    matmul: bf16
