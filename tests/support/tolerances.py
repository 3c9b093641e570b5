"""The tolerances that tests share, as relative L2 errors. A test that needs another one says why beside it."""

import torch

# Two computations of one model or layer, which sum in different orders.
EXACT = 2e-5  # float32
EXACT_FLOAT64 = 1e-11
MODEL_BFLOAT16 = 5e-2  # logits, against the same weights in float32
PATCHED_HYBRID = 1e-4  # float32, against transformers' own recurrences

# One parameter's gradient in bfloat16. On the PyTorch path most are within 0.05, and the worst, of two numbers, 0.27.
GRADIENT_BFLOAT16 = 0.2  # always allowed
GRADIENT_SLACK = 4  # times the PyTorch path's own error. The kernels, which round more often, have reached 3.1
GRADIENT_CEILING = 0.75  # never exceeded, so that a missing or doubled gradient always fails

# An op against its float64 token loop, by the dtype of the inputs.
OP_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 1e-2}
# Multiples of that for the gradients of decays: long sums of terms of both signs, which keep fewer digits.
SUMMED = {"dg": 3, "dw": 3, "dA_log": 4, "ddt_bias": 4}
# With one key throughout, the state already predicts most of each value, and the gradients of the delta rule's factors
# come from the small remainder. These multiples are about twice the largest measured on the kernels in bfloat16.
REPEATED_KEYS = {"dbeta": 8, "da": 6, "db": 15, "dkk": 6, "dlog_atk_scale": 6}

# A module against its float64 formula: twice the error of rounding one exact result; in float32, of a few operations.
MODULE_TOLERANCE = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 6e-4, torch.bfloat16: 5e-3}

# Softmax attention against its formula, by the dtype of the inputs.
ATTENTION_TOLERANCE = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 2e-5}
