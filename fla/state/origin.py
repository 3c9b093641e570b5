"""Describes the model that filled a cache, so that another model can refuse it."""

import json
from typing import Any, NamedTuple

# Config fields that change no state: those of the vocabulary, of training, of initialisation, and of speed.
_WITHOUT_EFFECT = frozenset(
    {
        *("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id", "tie_word_embeddings"),
        *("use_cache", "output_attentions", "output_hidden_states"),
        *("use_l2warp", "aux_loss_scale", "use_layer_wise_balance", "checkpoint_level"),
        *("min_train_chunk_size", "train_chunk_size_schedule"),
        *("initializer_range", "rescale_prenorm_residual", "A_init_range", "conv_init", "log_atk_scale_init"),
        *("dt_init_floor", "dt_init_scheme", "dt_min", "dt_max", "dt_scale", "a_log_init_lower", "gate_init_bias"),
        *("time_step_floor", "time_step_init_scheme", "time_step_min", "time_step_max", "time_step_scale"),
        *("attn_mode", "chunk_size", "mom_backend", "use_flash_moba", "max_position_embeddings"),
    }
)


class Origin(NamedTuple):
    """A model, as far as it decides what a state means. Its weights are no part of this."""

    shape: str  # its type, and a hash of its parameters' shapes
    settings: str | None = None  # its config's fields as JSON; unknown for a file of version 1

    def check_continues(self, cached: "Origin") -> None:
        """Raises unless this model can continue the states that `cached` has left."""
        if cached.shape != self.shape:
            raise ValueError(f"the cache comes from another model, {cached.shape}; this is {self.shape}")
        if cached.settings is None or self.settings is None or cached.settings == self.settings:
            return
        ours = json.loads(self.settings)
        for name, value in json.loads(cached.settings).items():
            if ours.get(name, value) != value:
                raise ValueError(f"the cache comes from another model, with `{name}={value}`; this has {ours[name]}")


def describe_settings(fields: dict[str, Any]) -> str:
    """Returns `Origin.settings` for a config's fields."""
    return json.dumps(_effective(fields), default=str)


def _effective(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    names = [name for name in value if name not in _WITHOUT_EFFECT and not str(name).startswith("fuse_")]
    return {name: _effective(value[name]) for name in names}
