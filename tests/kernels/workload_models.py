"""Trains and decodes each model type at its default head sizes, for `tests.support.ahead_of_time`."""

import torch

from fla._catalog import MODEL_TYPES
from fla.utils import hardware
from tests.support.default_heads import VOCABULARY, build_model


def launch(model_type):
    without_bfloat16 = hardware.gpu(torch.device("cpu")).arch == 75
    model = build_model(model_type).to(torch.float16 if without_bfloat16 else torch.bfloat16)
    ids = torch.randint(3, VOCABULARY, (2, 80))
    model(ids, labels=ids, use_cache=False).loss.backward()
    with torch.no_grad():
        model(ids[:, :1], past_key_values=model.eval()(ids, use_cache=True).past_key_values, use_cache=True)


def run():
    for model_type in MODEL_TYPES:
        launch(model_type)


def run_widest():
    """Keys of 256 and a decay by channel, which take the most tensor memory."""
    launch("gated_deltanet")
    launch("kda")
