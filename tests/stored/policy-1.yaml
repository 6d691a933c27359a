format: 1
extends: o2
fp8_when: always
tokens: 4096
sensitive: [head]
defaults:
  saved: fp8_inner
rules:
  - match: "**.gate"
    matmul: {scaling: row, grad_weight: bf16}
    master: 32
    momentum: bf16
  - match: {block: [-1], kind: linear, op: linear, min_width: 1, max_width: 64}
    variance: bf16
    reduce: fp32
