from collections import Counter

import pytest
import torch

from fla.decoding import choice


@pytest.fixture
def fused(kernel_device, monkeypatch):
    """Counts the fused calls by the sublayer's class. Float32 is fused too, so that tolerances can be tight."""
    from fla.decoding.sublayers import FUSED_STEPS

    counts = Counter()

    def counting(function):
        def run(layer, step):
            output = function(layer, step)
            if output is not None:
                counts[type(layer).__name__] += 1
            return output

        return run

    for kind, function in list(FUSED_STEPS.items()):
        monkeypatch.setitem(FUSED_STEPS, kind, counting(function))
    monkeypatch.setattr(choice, "DTYPES", {*choice.DTYPES, torch.float32})
    return counts
