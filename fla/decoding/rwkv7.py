"""The fused steps of RWKV-7's two sublayers. Each returns None, with nothing done, if it cannot."""

from torch import Tensor, nn

from fla.decoding.parts import are_plain_sequences, are_readable, read_output_norm
from fla.decoding.step import Linear, Step
from fla.kernels.decoding.rwkv7 import Projections, Weights, advance, shift
from fla.layers.base.rwkv import LoRA
from fla.layers.rwkv7 import RWKV7Attention, RWKV7FeedForward
from fla.utils.modules import is_plain

_SQUASHES = {nn.Identity: None, nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
_LARGEST_HEAD = 128 * 256  # numbers in a state that one program holds


def time_mix(layer: RWKV7Attention, step: Step) -> Tensor | None:
    shares = (layer.x_r, layer.x_w, layer.x_k, layer.x_v, layer.x_a, layer.x_g)
    maps = [layer.w_lora, layer.a_lora, layer.g_lora, *([] if layer.is_first else [layer.v_lora])]
    norm, pool = read_output_norm(layer.g_norm, step.x), step.state.old["recurrent_state"]
    if norm is None or norm.kind != "layer" or not all(map(_is_known, maps)) or pool.shape[2:].numel() > _LARGEST_HEAD:
        return None
    if not are_readable(step.x, *shares, layer.k_k, layer.k_a, layer.r_k) or len({x.dtype for x in shares}) > 1:
        return None
    if not layer.is_first and "v_first" not in step.carried:
        return None
    x_r, x_w, x_k, x_v, x_a, x_g = step.advance(shift, step.x, step.norm, shares, step.state.old["conv_state"])
    downs = (
        Linear(low_rank.lora[0], x, _SQUASHES[type(low_rank.lora[1])])
        for low_rank, x in zip(maps, (x_w, x_a, x_g, x_v), strict=False)
    )
    r, k, v, *lows = step.project(
        Linear(layer.r_proj, x_r), Linear(layer.k_proj, x_k), Linear(layer.v_proj, x_v), *downs
    )
    w, rate, gate, *v_share = step.project(*(Linear(m.lora[2], low) for m, low in zip(maps, lows, strict=True)))
    if layer.is_first:
        step.produced["v_first"] = step.by_sequence(v.contiguous())
        inputs = Projections(r, w, k, v, rate, gate, None, None)
    else:
        inputs = Projections(r, w, k, v, rate, gate, step.carried["v_first"].flatten(0, 1).contiguous(), v_share[0])
    own = Weights(layer.k_k, layer.k_a, layer.r_k, norm, layer.fuse_norm)
    return step.project_output(layer.o_proj, step.advance(advance, inputs, own, pool))


def channel_mix(layer: RWKV7FeedForward, step: Step) -> Tensor | None:
    if layer.act_fn is not layer.activations["sqrelu"] or not are_readable(step.x, layer.x_k):
        return None
    (x,) = step.advance(shift, step.x, step.norm, [layer.x_k], step.state.old["ffn_state"])
    return step.project_output(layer.value, step.project(Linear(layer.key, x, "sqrelu"))[0])


def _is_known(low_rank: LoRA) -> bool:
    if not (is_plain(low_rank, LoRA) and are_plain_sequences(low_rank.lora, length=3)):
        return False
    return any(is_plain(low_rank.lora[1], kind) for kind in _SQUASHES)
