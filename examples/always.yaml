# o2, with FP8 in every matmul that may have it, faster or not. For tests, and to emulate FP8 on small models.
extends: o2
fp8_when: always
