"""YOCO (Sun et al., 2024): layers with a small state, then layers that all attend to one set of keys and values."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from fla.layers.attn import Attention
from fla.layers.base.mixer import Mixer, open_state
from fla.layers.gated_deltanet import GatedDeltaNet
from fla.layers.yoco import YOCOCrossAttention, YOCOGatedRetention, YOCOSharedKVBuilder
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder, Flow
from fla.models.base.wrappers import count_virtual_tokens
from fla.modules.init import fan_in, starts_as
from fla.modules.residuals import depth_scorer, mix_depths
from fla.state.batch import Batch
from fla.state.eager import EagerState

__all__ = ["YOCOBlock", "YOCOConfig", "YOCOForCausalLM", "YOCOModel"]

_BOTH = {"qkv_bias": False, "rope_theta": 10000.0, "rope_inv_freq": "fla"}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "self_decoder_attn": _BOTH
    | {
        "type": "gated_deltanet",
        "mode": "chunk",
        "num_heads": 6,
        "num_v_heads": None,
        "head_dim": 256,
        "expand_v": 2.0,
        "use_gate": True,
        "use_short_conv": True,
        "conv_size": 4,
        "allow_neg_eigval": False,
        "gate_logit_normalizer": 16.0,
        "window_size": None,
    },
    "cross_decoder_attn": _BOTH | {"num_heads": 32, "num_kv_heads": None, "qk_norm": False},
}
_SELF_MIXERS = {"gated_deltanet": GatedDeltaNet, "gated_retention": YOCOGatedRetention, "swa": Attention}


class YOCOConfig(DecoderConfig):
    """Configures the YOCO model.

    `self_decoder_attn` and `cross_decoder_attn` gain their defaults and lose unknown keys.
    The first `num_self_decoder_layers` of `num_hidden_layers` form the self-decoder.
    """

    model_type = "yoco"
    lacks = ("attn", "layer_overrides", "multipliers", "residual_streams")

    num_hidden_layers: int = 21
    num_self_decoder_layers: int = 10
    self_decoder_attn: dict | None = None
    cross_decoder_attn: dict | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _DEFAULTS:
            if not isinstance(value, dict | None):
                raise ValueError(f"`{name}` must be None or a dict, got {value!r}")
            value = {key: (value or {}).get(key, default) for key, default in _DEFAULTS[name].items()}
            value |= {key: value[key] or value["num_heads"] for key in ("num_v_heads", "num_kv_heads") if key in value}
        super().__setattr__(name, value)

    def check(self) -> None:
        super().check()
        own: Any = self.self_decoder_attn
        if own["type"] not in _SELF_MIXERS:
            raise ValueError(f"`self_decoder_attn['type']` must be one of {list(_SELF_MIXERS)}, got {own['type']!r}")
        if own["type"] == "swa" and own["window_size"] is None:
            raise ValueError("`self_decoder_attn` of type 'swa' needs a `window_size`")
        if self.num_self_decoder_layers < 0:
            raise ValueError(f"`num_self_decoder_layers` must not be negative, got {self.num_self_decoder_layers}")


def _with_fan_in(module: Any) -> Any:
    for part in module.modules():
        if isinstance(part, nn.Linear):
            starts_as(part, weight=fan_in)
    return module


class YOCOBlock(Block):
    """A block of the self-decoder, or from `num_self_decoder_layers` on, of the cross-decoder."""

    def build_mixer(self, config: Any, layer_idx: int) -> Mixer:
        own = config.self_decoder_attn
        if layer_idx >= config.num_self_decoder_layers:
            return _with_fan_in(config.build(YOCOCrossAttention, layer_idx, offered=config.cross_decoder_attn))
        offered = own | {"num_kv_heads": own["num_v_heads"], "head_dim": None} if own["type"] == "swa" else own
        return config.build(_SELF_MIXERS[own["type"]], layer_idx, offered=offered)

    def build_mlp(self, config: Any, layer_idx: int) -> nn.Module:
        return _with_fan_in(super().build_mlp(config, layer_idx))


class YOCOModel(Decoder):
    """The YOCO decoder, which returns hidden states.

    With `skip_cross_decoder` only each sequence's last real token enters the cross layers, so the output has length 1.
    """

    config_class = YOCOConfig
    block_class = YOCOBlock

    def build_layers(self, config: Any) -> None:
        starts_as(self.embeddings, weight=partial(nn.init.normal_, std=config.hidden_size**-0.5))
        first = config.num_self_decoder_layers
        self.self_layers = nn.ModuleList(self.block_class(config, index) for index in range(first))
        if config.num_hidden_layers > first:
            builder = config.build(YOCOSharedKVBuilder, first, offered=config.cross_decoder_attn)
            self.shared_kv_builder = _with_fan_in(builder)
            if config.attnres_block_size is not None:
                self.shared_kv_res_proj, self.shared_kv_res_norm = depth_scorer(config.hidden_size, config.norm_eps)
        self.cross_layers = nn.ModuleList(self.block_class(config, i) for i in range(first, config.num_hidden_layers))

    @property
    def cache_slots(self) -> int:
        return len(self.self_layers) + bool(self.cross_layers)

    def embed(self, input_ids: Tensor) -> Tensor:
        return self.embeddings(input_ids) * self.config.hidden_size**0.5

    def run_layers(self, flow: Flow) -> None:
        skips, cache = flow.keywords.pop("skip_cross_decoder", False), flow.cache
        if skips and (flow.inputs is not None or flow.batch.documents):
            raise ValueError("`skip_cross_decoder` cannot be combined with `output_hidden_states` or packed documents")
        for block in self.self_layers:
            flow.through(block)
        if not self.cross_layers:
            if skips:
                _keep_last_tokens(flow)
            return
        x, earlier = flow.x, flow.handoff.sources
        if earlier:
            x = mix_depths([*earlier, x], self.shared_kv_res_proj, self.shared_kv_res_norm)
        state = open_state(cache, len(self.self_layers), flow.batch, flow.use_cache)
        positions = state.positions(x)
        k, v, _ = self.shared_kv_builder(x, positions=positions)
        flow.carried |= {"shared_k": k, "shared_v": v, "positions": positions.expand(x.shape[0], -1)}
        if cache is not None:  # without one the layers read the carried tensors, which checkpointing can track
            flow.cache, flow.keywords["read"] = None, state.keys(k, v)
        if skips:
            assert isinstance(state, EagerState)  # the keyword comes only through `forward`
            flow.keywords["read"] = state.keys_for_last_tokens(k, v)
            _keep_last_tokens(flow)
        for block in self.cross_layers:
            flow.through(block)
        state.commit()


def _keep_last_tokens(flow: Flow) -> None:
    last = (flow.batch.cu_seqlens_on(flow.x.device)[1:] - 1).clamp_min(0)
    flow.rearrange(lambda x: x.flatten(0, 1)[last, None], Batch(flow.batch.rows, 1))


@register
class YOCOForCausalLM(CausalLM):
    """The YOCO decoder with a language-model head.

    `YOCOModel` describes how a call can skip the cross-decoder.
    """

    model_class = YOCOModel
    trains_without_logits = True

    def check_keywords_for_loss(self, keywords: dict[str, Any]) -> None:
        if keywords.get("skip_cross_decoder"):
            raise ValueError("`labels` need an output for each token, which `skip_cross_decoder` does not give")

    def prepare_inputs_for_generation(  # type: ignore[override]
        self,
        input_ids: Tensor | None = None,
        past_key_values: Any = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        if count_virtual_tokens(self):
            raise NotImplementedError("PEFT's prompt learning embeds the prompt without YOCO's factor √hidden_size")
        given = (input_ids, past_key_values, attention_mask, inputs_embeds)  # `generate` looks for these names
        inputs = super().prepare_inputs_for_generation(*given, *args, **kwargs)
        tokens, keep = inputs.get("inputs_embeds", inputs["input_ids"]), inputs.get("logits_to_keep")
        wants_states = inputs.get("output_hidden_states") or self.config.output_hidden_states
        speculates = getattr(inputs["past_key_values"], "is_recording", False)  # that loop asks for more logits later
        if tokens.shape[1] > 1 and isinstance(keep, int) and keep == 1 and not (wants_states or speculates):
            inputs.setdefault("skip_cross_decoder", True)
        return inputs
