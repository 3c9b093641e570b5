"""CAT (Prakash, Puli and Ranganath, 2025): a token sees its own chunk, and one vector for each earlier chunk.

The decoder works on groups of slots: the previous chunk's summary, a separator, and a chunk of tokens.
The cache holds only token ids, and each call recomputes the whole prefix from them.
"""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.mixer import open_state, whole_size
from fla.models.base.block import Block
from fla.models.base.cat_compressor import CATAttention, CATCompressor
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder, Flow
from fla.models.base.vocabulary import follow_vocabulary
from fla.state.batch import Batch, locate_tokens

__all__ = ["CATBlock", "CATConfig", "CATForCausalLM", "CATModel"]


class CATConfig(DecoderConfig):
    """Configures the CAT model, which attends to its current chunk and to one compressed vector for each earlier one.

    `Attention` describes the other fields.

    Args:
        max_chunk_size: The most tokens that one vector stands for.
        dim_fx: The width of that vector, which must equal `hidden_size`.
        compressor_hidden_size, compressor_num_layers, compressor_num_heads: By default a half, a quarter and a half of
            the decoder's.
        train_chunk_size_schedule: With "power_of_2", training doubles the chunk size from step to step, in a cycle.
        min_train_chunk_size: Where that cycle starts.
        pad_to_multiple_of: Never changes a result, and nothing is padded here.
    """

    model_type = "cat"
    lacks = ("attn", "attnres_block_size", "layer_overrides", "multipliers", "residual_streams")

    num_heads: int = 32
    num_kv_heads: int | None = None
    max_chunk_size: int = 16
    dim_fx: int | None = None
    compressor_hidden_size: int | None = None
    compressor_num_layers: int | None = None
    compressor_num_heads: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    rope_theta: float = 10000.0
    max_position_embeddings: int = 2048
    pad_to_multiple_of: int | None = 512
    elementwise_affine: bool = True
    use_cache: bool = False
    train_chunk_size_schedule: str | None = "power_of_2"
    min_train_chunk_size: int = 2

    def check(self) -> None:
        super().check()
        self.dim_fx = self.dim_fx or self.hidden_size
        self.compressor_hidden_size = self.compressor_hidden_size or self.hidden_size // 2
        self.compressor_num_layers = self.compressor_num_layers or max(1, self.num_hidden_layers // 4)
        self.compressor_num_heads = self.compressor_num_heads or max(1, self.num_heads // 2)
        if self.dim_fx != self.hidden_size:
            raise ValueError(f"`dim_fx` must equal `hidden_size`, {self.hidden_size}, got {self.dim_fx}")
        if (schedule := self.train_chunk_size_schedule) not in (None, "none", "fixed", "power_of_2"):
            warnings.warn(f"`train_chunk_size_schedule={schedule!r}` is read as None, not 'power_of_2'", stacklevel=2)
        for name in self.field_names():
            if name.startswith("compressor_") or name.endswith("_chunk_size"):
                whole_size(f"`{name}`", getattr(self, name))


class CATBlock(Block):
    """A block whose mixer is `CATAttention`."""

    def build_mixer(self, config: CATConfig, layer_idx: int) -> CATAttention:
        return CATAttention(config, layer_idx)


class CATModel(Decoder):
    """The CAT decoder, which returns hidden states.

    `chunk_size` defaults to `max_chunk_size`, and in training to the schedule's next size.
    """

    config_class = CATConfig
    block_class = CATBlock
    cache_slots, replayable, zeroed_buffers = 1, False, ("_train_chunk_size_step",)
    _train_chunk_size_step: Tensor

    def build_layers(self, config: Any) -> None:
        self.compressor = CATCompressor(config)
        self.separator = nn.Embedding(1, config.hidden_size)
        self.adaptive_token = nn.Embedding(config.max_chunk_size + 1, config.hidden_size)
        self.register_buffer("_train_chunk_size_step", torch.zeros((), dtype=torch.long))
        super().build_layers(config)

    @property
    def longest_sequence(self) -> int:  # type: ignore[override]
        """At the default chunk size."""
        return self.config.max_position_embeddings // self.config.max_chunk_size * self.config.max_chunk_size

    def set_input_embeddings(self, value: Any) -> None:
        """The compressor's own embeddings follow a resized vocabulary."""
        super().set_input_embeddings(value)
        follow_vocabulary(self.compressor.wte, value)

    def embed(self, input_ids: Tensor) -> Tensor:
        return input_ids.long()  # they are embedded once they lie in chunks

    def run_layers(self, flow: Flow) -> None:
        if flow.x.ndim != 2:
            raise NotImplementedError("`inputs_embeds` cannot be used: CAT's compressor needs `input_ids`")
        ids, batch, cache, given = flow.x, flow.batch, flow.cache, flow.keywords.pop("chunk_size", None)
        size, bounds = self._chunk_size(given), batch.cu_seqlens_on(ids.device).long()
        state = open_state(cache, 0, batch, flow.use_cache)
        tokens, starts, lengths = ids, bounds[:-1], bounds.diff()
        if (history := state.history((ids[:, :, None],))) is not None:
            tokens, steps = history.tensors[0], history.tensors[0].shape[1]
            lengths = torch.full_like(lengths, steps) if history.lengths is None else history.lengths
            starts = steps * torch.arange(1, len(lengths) + 1, device=ids.device) - lengths
        if (longest := -(-int(lengths.max()) // size) * size) > (limit := self.config.max_position_embeddings):
            raise ValueError(
                f"a sequence has {longest} tokens in whole chunks, but `max_position_embeddings` is {limit}"
            )

        groups = lengths // size + 1
        owner, firsts = torch.repeat_interleave(groups), groups.cumsum(0) - groups
        numbers = (torch.arange(len(owner), device=ids.device) - firsts[owner])[:, None]
        place = numbers * size + torch.arange(size, device=ids.device)
        chunks = F.pad(tokens.flatten(), (1, 0))[(starts[owner, None] + place + 1) * (place < lengths[owner, None])]
        summaries = self.compressor(chunks, numbers.clamp_max(limit - 1)).roll(1, 0)[:, None]
        opening = torch.where(numbers[..., None] == 0, self.adaptive_token(torch.full_like(numbers, size)), summaries)
        flow.x = torch.cat([opening, self.separator(torch.zeros_like(numbers)), self.embeddings(chunks)], 1)
        flow.batch, flow.cache, flow.carried["first_groups"] = Batch(*flow.x.shape[:2]), None, firsts[owner].cpu()
        super().run_layers(flow)

        # A chunk's last token takes its output from the next separator, which sees the summary.
        sequence, index = locate_tokens(bounds, ids.numel())
        count = (index + 1 + (lengths - bounds.diff())[sequence]).minimum(lengths[sequence]).view_as(ids)
        group, flow.carried = firsts[sequence].view_as(ids) + count // size, {}
        flow.rearrange(lambda x: x[group, count % size + 1], batch)
        state.commit()
        if given is None and self._follows_schedule():
            self._train_chunk_size_step += 1

    def _follows_schedule(self) -> bool:
        return self.training and self.config.train_chunk_size_schedule == "power_of_2"

    def _chunk_size(self, given: int | None) -> int:
        least, most = self.config.min_train_chunk_size, self.config.max_chunk_size
        if given is None:
            cycle = [least << n for n in range((most // least).bit_length())] if self._follows_schedule() else []
            return cycle[int(self._train_chunk_size_step) % len(cycle)] if cycle else most
        if type(given) is not int or not 1 <= given <= most:
            raise ValueError(f"`chunk_size` must be an integer from 1 to `max_chunk_size`, {most}, got {given!r}")
        return given


@register
class CATForCausalLM(CausalLM):
    """The CAT decoder with a language-model head.

    `CATModel` describes the call's chunk size.
    """

    model_class = CATModel

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The cache of token ids is on by default, as speculative decoding needs one."""
        return super().generate(*args, **{"use_cache": True, **kwargs})
