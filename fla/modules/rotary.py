"""Rotary position embeddings. Angles are computed at each call, so there is no table to size, load or outgrow."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from fla._compat.torch_internals import in_func_transform, is_traced
from fla.ops.core.custom_op import KernelOp, infers_on_host
from fla.state.batch import token_positions
from fla.utils.allocation import allocate_like
from fla.utils.checks import INTEGERS, check_cu_seqlens, check_tensor
from fla.utils.hardware import uses_kernels
from fla.utils.precision import cast, widen

__all__ = ["RotaryEmbedding", "rotary_embedding", "rotate_complex"]

_MOST_SHARED_POSITIONS = 1024  # of the tables that outlive a call


def _positions(x: Tensor, offset: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    check_tensor("x", x, ["B", "T", "H", "D"])
    sequences = check_cu_seqlens(cu_seqlens, x)
    if isinstance(offset, Tensor):
        check_tensor("seqlen_offset", offset, [sequences], x.device, INTEGERS)
    return token_positions(x, offset, cu_seqlens)


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns x [B, T, H, D] by tables [B or 1, T, R], or [B or 1, T, 2, R] with a row for each member of a pair."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise ValueError(f"cannot rotate {width} channels of heads that have {x.shape[-1]}")
    if cos.ndim == 3:
        cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    if uses_kernels(x) and width and not (cos.requires_grad or sin.requires_grad or in_func_transform()):
        return _ROTATE(x, cos, sin, interleaved, False)
    precise = torch.promote_types(x.dtype, torch.float32)
    cos, sin, part = cast(cos, precise), cast(sin, precise), x if width == x.shape[-1] else x[..., :width]
    (cos_a, cos_b), (sin_a, sin_b) = ((t, t) if t.shape[2] == 1 else t.chunk(2, 2) for t in (cos, sin))
    a, b = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    pairs = [torch.addcmul(a * cos_a, b, sin_a, value=-1), torch.addcmul(b * cos_b, a, sin_b)]
    turned = cast(torch.stack(pairs, -1).flatten(-2) if interleaved else torch.cat(pairs, -1), x.dtype)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def _allocate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool) -> Tensor:
    return allocate_like(x)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, cos, sin, ctx.interleaved, ctx.transposed = inputs
    ctx.save_for_backward(cos, sin)


def _differentiate(ctx: Any, dy: Tensor | None) -> tuple[Tensor, ...]:
    return () if dy is None else (_ROTATE(dy, *ctx.saved_tensors, ctx.interleaved, not ctx.transposed),)


_ROTATE = KernelOp("rotary_rotate", "nn.rotary:rotate", _allocate)
_ROTATE.register_autograd(_differentiate, _save)


def _zero_before_start(x: Tensor, positions: Tensor) -> Tensor:
    return x.masked_fill(positions[:, :, None, None] < 0, 0)


def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
) -> Tensor:
    """Rotates the first 2 R channels of each head by given tables. No result depends on `chunk_indices`.

    Args:
        x: [B, T, H, D].
        cos: [positions, R].
        sin: [positions, R].
        interleaved: Whether pairs are neighbouring channels, and not channels R apart.
        inplace: Whether to write the result to `x`.
        seqlen_offsets: The first position: one number, or [N].
        cu_seqlens: [N + 1] boundaries of packed sequences, whose positions restart.

    Returns:
        [B, T, H, D]. Tokens at negative positions are zero.
    """
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    check_tensor("cos", cos, ["positions", "R"], x.device)
    check_tensor("sin", sin, cos.shape, x.device)
    row = positions.clamp_min(0)
    turned = _zero_before_start(rotate_pairs(x.clone() if inplace else x, cos[row], sin[row], interleaved), positions)
    return x.copy_(turned) if inplace else turned


def rotate_complex(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """Returns `x` [B, T, H, D] times `freqs_cis` [B or 1, T, R], with neighbouring channels as complex numbers.

    This is Llama 4's form of rotary positions.
    """
    check_tensor("x", x, ["B", "T", "H", "D"])
    check_tensor("freqs_cis", freqs_cis, ["B or 1", x.shape[1], "R"], x.device, (torch.complex64, torch.complex128))
    if freqs_cis.shape[0] not in (1, x.shape[0]):
        raise ValueError(f"`freqs_cis` must have 1 or {x.shape[0]} rows, got {freqs_cis.shape[0]}")
    return rotate_pairs(x, freqs_cis.real, freqs_cis.imag, True)


def _frequencies(dim: int, base: float, device: torch.device) -> Tensor:
    return 1 / base ** (torch.arange(0, dim, 2, device=device, dtype=torch.float32) / dim)


_kept_frequencies = lru_cache(maxsize=64)(_frequencies)


def _tables(positions: Tensor, frequencies: Tensor, factor: float) -> Tensor:
    angle = positions.unsqueeze(2) * frequencies
    tables = torch.stack([angle.cos(), angle.sin()])
    return tables if factor == 1 else tables * factor


@lru_cache(maxsize=4)
def _shared_tables(
    positions: tuple[tuple[int, ...], ...], frequencies: tuple[float, ...], factor: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """[cos | cos] and [-sin | sin], each [B or 1, T, 1, 2 R]. Found by value, so that a model's layers share them."""
    rates = torch.tensor(frequencies, dtype=torch.float32, device="cpu")
    cos, sin = widen(cast(_tables(torch.tensor(positions, device="cpu"), rates, factor), dtype)).unsqueeze(3).unbind()
    return torch.cat([cos, cos], 3), torch.cat([-sin, sin], 3)


def _rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`rotate_pairs` by `_shared_tables`, in half as many ops."""
    width = cos.shape[3]
    part = x if width == x.shape[3] else x[..., :width]
    turned = cast((part * cos).addcmul_(part.roll(width // 2, 3), sin), x.dtype)
    return turned if part is x else torch.cat([turned, x[..., width:]], 3)


@dataclass
class _Extent:
    """The positions that a `RotaryEmbedding` has been called with. No result depends on it."""

    length: int = 0
    dtype: torch.dtype = torch.float32
    device: torch.device | None = None


class RotaryEmbedding(nn.Module):
    """Rotary position embeddings for q and k. Angles are always float32, whatever `pos_idx_in_fp32` says.

    Args:
        dim: How many of a head's first channels are rotated. Even.
        base: The base of the wavelengths.
        scale_base: Adds xPos scaling, unless it is None.
        interleaved: Whether pairs are neighbouring channels, and not channels dim / 2 apart.
        device: Of the frequencies.
    """

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        scale_base: float | None = None,
        interleaved: bool = False,
        pos_idx_in_fp32: bool = True,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        if dim < 2 or dim % 2:
            raise ValueError(f"`dim` must be a positive even number, got {dim}")
        self.dim, self.base, self.scale_base, self.interleaved = dim, float(base), scale_base, interleaved
        self.pos_idx_in_fp32 = pos_idx_in_fp32
        self.centre: int | None = None  # of the xPos scale; set once, or cached keys would stop matching
        self._extent = _Extent()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_extent": _Extent(), **state})  # older pickles lack it

    def extra_repr(self) -> str:
        return f"dim={self.dim}, base={self.base}, scale_base={self.scale_base}, interleaved={self.interleaved}"

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        seqlen_offset: int | Tensor = 0,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        chunk_indices: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Rotates q and k. No result depends on `chunk_indices`.

        Args:
            q: [B, T, H, D].
            k: [B, T, G, D].
            seqlen_offset: The first position: one number, or [N].
            cu_seqlens: [N + 1] boundaries of packed sequences, whose positions restart.
            max_seqlen: The longest sequence. That of the first call centres xPos's scale.

        Returns:
            The rotated `(q, k)`. Tokens at negative positions are zero.
        """
        positions = _positions(q, seqlen_offset, cu_seqlens)
        if self.scale_base is not None and self.centre is None:
            self.centre = (max_seqlen or q.shape[1] + (seqlen_offset if isinstance(seqlen_offset, int) else 0)) // 2
        if not torch.compiler.is_compiling():
            self._note_extent(q, seqlen_offset, max_seqlen)
        q, k = self.rotate(q, k, positions)
        return _zero_before_start(q, positions), _zero_before_start(k, positions)

    def _note_extent(self, q: Tensor, seqlen_offset: int | Tensor, max_seqlen: int | None) -> None:
        length = max(max_seqlen or 0, q.shape[1] + (seqlen_offset if isinstance(seqlen_offset, int) else 0))
        self._extent.length = max(self._extent.length, length)
        self._extent.dtype, self._extent.device = q.dtype, q.device

    def _query_table(self, index: int) -> Tensor | None:
        if self._extent.device is None:
            return None
        for_q, _ = self._scaled_tables(torch.arange(self._extent.length, device=self._extent.device)[None])
        return for_q[index, 0].to(self._extent.dtype)

    @property
    def _cos_cached(self) -> Tensor | None:
        """Upstream FLA's table [positions, dim / 2] for the positions called so far, made when it is read."""
        return self._query_table(0)

    @property
    def _sin_cached(self) -> Tensor | None:
        """The sines that go with `_cos_cached`."""
        return self._query_table(1)

    def frequencies(self, device: torch.device) -> tuple[Tensor, float]:
        """The angle per position of each pair of channels, and a factor for the result."""
        # A tensor made in a trace or a CUDA graph must not outlive it.
        may_keep = device.type == "cpu" and not (torch.compiler.is_compiling() or is_traced())
        return (_kept_frequencies if may_keep else _frequencies)(self.dim, self.base, device), 1.0

    def tables(self, positions: Tensor) -> Tensor:
        """cos and sin, [2, B or 1, T, R]."""
        return _tables(positions, *self.frequencies(positions.device))

    def _tables_on_host(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor] | None:
        """`_shared_tables`, where they give what `tables` and `rotate_pairs` would."""
        if not infers_on_host(q) or self.interleaved or self.scale_base is not None:
            return None
        if type(self).tables is not RotaryEmbedding.tables or self.dim > min(q.shape[-1], k.shape[-1]):
            return None
        if q.ndim != 4 or k.dtype != q.dtype or not 0 < positions.numel() <= _MOST_SHARED_POSITIONS:
            return None
        frequencies, factor = self.frequencies(positions.device)
        if frequencies.dtype != torch.float32 or frequencies.ndim != 1 or positions.dtype not in INTEGERS:
            return None
        return _shared_tables(tuple(map(tuple, positions.tolist())), tuple(frequencies.tolist()), factor, q.dtype)

    def _scaled_tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The tables for q and for k, which differ under xPos."""
        tables = self.tables(positions)
        if self.scale_base is None:
            return tables, tables
        channel = torch.arange(0, self.dim, 2, device=positions.device, dtype=torch.float32)
        power = (positions[:, :, None] - (self.centre or 0)) / self.scale_base
        scale = ((channel + 0.4 * self.dim) / (1.4 * self.dim)) ** power
        return tables * scale, tables / scale

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Rotates q and k [B, T, heads, D] to the given `positions` [B or 1, T]."""
        check_tensor("k", k, [*q.shape[:2], "H", "D"], q.device)
        if (shared := self._tables_on_host(q, k, positions)) is not None:
            return _rotate_halves(q, *shared), _rotate_halves(k, *shared)
        for_q, for_k = self._scaled_tables(positions)
        q_cos, q_sin = k_cos, k_sin = cast(for_q, q.dtype).unsqueeze(3).unbind()
        if for_k is not for_q:
            k_cos, k_sin = cast(for_k, q.dtype).unsqueeze(3).unbind()
        return rotate_pairs(q, q_cos, q_sin, self.interleaved), rotate_pairs(k, k_cos, k_sin, self.interleaved)
