"""Numbers and widths of heads."""

from dataclasses import dataclass

from torch import Tensor

from fla.layers.base.mixer import whole_size


@dataclass(frozen=True)
class HeadShape:
    """The heads of a linear-attention layer. Each constructor checks its arguments, and names them in its errors."""

    num_heads: int  # query heads
    num_kv_heads: int  # key and value heads: fewer than `num_heads` with grouped queries
    num_v_heads: int  # output heads: more than `num_heads` with grouped values
    head_k_dim: int
    head_v_dim: int

    @classmethod
    def from_hidden_size(
        cls, hidden_size: int, num_heads: int, expand_k: float, expand_v: float, num_kv_heads: int | None = None
    ) -> "HeadShape":
        """The heads share `hidden_size * expand_k` key channels and `hidden_size * expand_v` value channels."""
        hidden_size, heads = whole_size("`hidden_size`", hidden_size), whole_size("`num_heads`", num_heads)
        kv_heads = heads if num_kv_heads is None else whole_size("`num_kv_heads`", num_kv_heads)
        whole_size("`num_heads` / `num_kv_heads`", heads / kv_heads)
        head_k_dim = whole_size("`hidden_size` * `expand_k` / `num_heads`", hidden_size / heads * expand_k)
        head_v_dim = whole_size("`hidden_size` * `expand_v` / `num_heads`", hidden_size / heads * expand_v)
        return cls(heads, kv_heads, heads, head_k_dim, head_v_dim)

    @classmethod
    def from_head_dim(
        cls, head_dim: int, num_heads: int, expand_v: float = 1, num_v_heads: int | None = None, expand_k: float = 1
    ) -> "HeadShape":
        """Each head has `head_dim * expand_k` key channels and `head_dim * expand_v` value channels."""
        heads = whole_size("`num_heads`", num_heads)
        v_heads = heads if num_v_heads is None else whole_size("`num_v_heads`", num_v_heads)
        whole_size("`num_v_heads` / `num_heads`", v_heads / heads)
        head_dim = whole_size("`head_dim`", head_dim)
        head_k_dim = whole_size("`head_dim` * `expand_k`", head_dim * expand_k)
        head_v_dim = whole_size("`head_dim` * `expand_v`", head_dim * expand_v)
        return cls(heads, heads, v_heads, head_k_dim, head_v_dim)

    @classmethod
    def from_expand_ratio(cls, hidden_size: int, num_heads: int | None, expand_ratio: int | None) -> "HeadShape":
        """Each head has `expand_ratio` key channels, and the values share `hidden_size`.

        Either of `num_heads` and `expand_ratio` may be None, and is then `hidden_size` divided by the other.
        """
        hidden_size = whole_size("`hidden_size`", hidden_size)
        if num_heads is None:
            if expand_ratio is None:
                raise ValueError("`num_heads` and `expand_ratio` cannot both be None")
            num_heads = hidden_size // whole_size("`expand_ratio`", expand_ratio)
        heads = whole_size("`num_heads`, or `hidden_size` // `expand_ratio`,", num_heads)
        head_k_dim = whole_size("`expand_ratio`", expand_ratio or hidden_size // heads)
        head_v_dim = whole_size("`hidden_size` / `num_heads`", hidden_size / heads)
        return cls(heads, heads, heads, head_k_dim, head_v_dim)


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """Reshapes [B, T, H * head_dim] to [B, T, H, head_dim]. H is inferred, as tensor parallelism changes it."""
    return x.unflatten(-1, (-1, head_dim))


def repeat_heads(heads: int, *tensors: Tensor) -> list[Tensor]:
    """Repeats each head of every tensor [B, T, H, ...] until the tensor has `heads` of them."""
    return [x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2) for x in tensors]
