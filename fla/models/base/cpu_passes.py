"""`generate`'s passes on a CPU, where calling a small block costs as much as its arithmetic.

They skip the decoder's output object. For the common shape of block, what it asks at each call is asked only once.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.layers.attn import Attention
from fla.layers.base.mixer import Mixer
from fla.layers.base.softmax import SoftmaxMixer
from fla.models.base.block import Block
from fla.models.base.cache import Cache
from fla.models.base.decoder import Decoder
from fla.modules.mlp import GatedMLP
from fla.modules.moe import MoE
from fla.modules.norm import RMSNorm
from fla.modules.zero_centered_norm import ZeroCenteredRMSNorm
from fla.ops.core.custom_op import infers_on_host
from fla.ops.nn.norm import unit_rms_on_host
from fla.runtime.model_guard import count_hooks
from fla.state.batch import Batch
from fla.state.protocol import MixerState
from fla.utils.modules import inherits_forward, is_plain, is_unmodified


class _Sublayers(NamedTuple):
    layer_idx: int
    mixer_norm: Callable[[Tensor], Tensor]
    mix: Callable[[Tensor, MixerState], Tensor]
    mlp_norm: Callable[[Tensor], Tensor]
    mlp: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, block: Any) -> "_Sublayers":
        (mixer_norm, mixer), (mlp_norm, mlp) = block.mixer_parts(), block.mlp_parts()
        return cls(block.layer_idx, _bare_norm(mixer_norm), _bare_mix(mixer), _bare_norm(mlp_norm), _bare_mlp(mlp))


class CPUPasses:
    """The calls of `decoder` on `cache` during one decoding loop."""

    def __init__(self, decoder: Decoder, cache: Cache) -> None:
        self._decoder, self._cache = decoder, cache
        self._blocks: list[_Sublayers] = []
        self._hooks = -1

    def run(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor | None:
        """Returns the last token's hidden state [B, 1, D], or None if `Decoder.forward` has to run."""
        decoder, cache = self._decoder, self._cache
        if not (infers_on_host(input_ids) and is_unmodified(decoder)):
            return None
        if input_ids.ndim != 2 or input_ids.dtype != torch.long or input_ids.numel() == 0:
            return None
        decoder.check_cache(cache)
        batch = Batch.from_call(input_ids, attention_mask, cache.get_seq_length(), {})
        if batch.cu_seqlens is not None:
            return None
        if self._hooks != count_hooks():  # the first call, or a hook has been added somewhere since
            self._hooks = count_hooks()
            blocks: Any = decoder.layers if _is_plain_stack(decoder) else ()
            self._blocks = list(map(_Sublayers.of, blocks))
        with cache.transaction():
            hidden = self._run_blocks(input_ids, batch) if self._blocks else decoder.run_tokens(input_ids, batch, cache)
            cache.set_origin(decoder.cache_origin)
            cache.log_input(input_ids, batch)
        return hidden[:, -1:].contiguous()  # or the head would multiply row by row

    def _run_blocks(self, input_ids: Tensor, batch: Batch) -> Tensor:
        """`Decoder.run_tokens` for a plain stack."""
        decoder, states = self._decoder, self._cache
        x = decoder.embed(input_ids)
        for block in self._blocks:
            state = states.open_layer(block.layer_idx, batch, True)
            x = x + block.mix(block.mixer_norm(x), state)
            state.commit()
            x = x + block.mlp(block.mlp_norm(x))
        return getattr(decoder, decoder.norm_name)(x)


def _bare_norm(norm: Any) -> Callable[[Tensor], Tensor]:
    is_rms = type(norm) in (RMSNorm, ZeroCenteredRMSNorm) and is_plain(norm, type(norm)) and norm.bias is None
    gain = norm.gain() if is_rms else None
    if gain is None or gain.dtype != torch.float32:
        return norm.forward
    return lambda x: unit_rms_on_host(x, norm.eps).mul_(gain) if x.dtype == gain.dtype else norm.forward(x)


def _bare_mix(mixer: Any) -> Callable[[Tensor, MixerState], Tensor]:
    """`Attention` only calls its projections, so a shallow copy of it can hold functions in their place."""
    if type(mixer) is not Attention:
        return mixer.mix
    bare: Any = copy.copy(mixer)
    for name, child in bare.named_children():
        vars(bare)[name] = partial(F.linear, weight=child.weight, bias=child.bias) if is_plain(child) else child
    return bare.mix


def _bare_mlp(mlp: Any) -> Callable[[Tensor], Tensor]:
    if type(mlp) is MoE:
        return lambda x: mlp.forward(x)[0]
    linears = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if mlp.hidden_act != "swish" or not all(is_plain(linear) and linear.bias is None for linear in linears):
        return mlp.forward
    gate, up, down = (linear.weight for linear in linears)
    return lambda x: F.linear(F.silu(F.linear(x, gate), inplace=True).mul_(F.linear(x, up)), down)


def _is_plain_stack(decoder: Decoder) -> bool:
    kind = type(decoder)
    if kind.run_layers is not Decoder.run_layers or kind.run_blocks is not Decoder.run_blocks:
        return False
    if kind.run_tokens is not Decoder.run_tokens or decoder.output_scale != 1 or decoder.training:
        return False
    return all(map(_is_plain_block, decoder.layers))


def _is_plain_block(block: Any) -> bool:
    """Whether it is two pre-norm sublayers that exchange nothing with other blocks, and nothing watches their calls."""
    if not isinstance(block, Block) or type(block).transform is not Block.transform:
        return False
    if inspect.unwrap(type(block).forward) is not inspect.unwrap(Block.forward):  # transformers wraps each subclass's
        return False
    if not (block.has_mixer and block.has_mlp and block.input_scale == block.residual_scale == 1):
        return False
    if block.post_norm or block.streams or block.group_size is not None:
        return False
    (mixer_norm, mixer), (mlp_norm, mlp) = block.mixer_parts(), block.mlp_parts()
    if not (inherits_forward(mixer, Mixer) or inherits_forward(mixer, SoftmaxMixer)):
        return False
    if mixer.extra_inputs or mixer.extra_outputs or type(mlp) not in (GatedMLP, MoE):
        return False
    return all(map(is_unmodified, (block, mixer_norm, mixer, mlp_norm, mlp)))
