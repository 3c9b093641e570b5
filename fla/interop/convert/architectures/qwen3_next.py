"""Qwen3-Next: Qwen3.5 with experts, but with its recurrent layers' projections interleaved by key head."""

from dataclasses import replace

from fla.interop.convert.architectures import qwen3_5
from fla.interop.convert.common import qwen_sparse_layers
from fla.interop.convert.conversion import Conversion, Joined, SourceOptions


def describe(source: SourceOptions) -> Conversion:
    later = qwen3_5.add_experts(qwen3_5.describe(source), source, qwen_sparse_layers(source))
    interleaved = {
        "in_proj_qkvz": Joined(("q_proj", "k_proj", "v_proj", "g_proj"), blocks=source.linear_num_key_heads),
        "in_proj_ba": Joined(("b_proj", "a_proj"), blocks=source.linear_num_key_heads),
    }
    return replace(later, joined={**later.joined, **interleaved})
