"""References of TTT and Titans."""

from torch import Tensor

from fla._compat.upstream.references.exact import in_pytorch
from fla.ops.titans import chunk_titans_linear
from fla.ops.ttt import chunk_ttt_linear


def chunk_ttt_linear_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    b: Tensor,
    eta: Tensor | float,
    scale: float | None = None,
    eps: float = 1e-6,
    mini_batch_size: int = 16,
    initial_state: Tensor | None = None,
    initial_state_bias: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`chunk_ttt_linear`, whose `chunk_size` is `mini_batch_size` here."""
    states = (initial_state, initial_state_bias, output_final_state)
    return in_pytorch(chunk_ttt_linear, v, q, k, v, w, b, eta, scale, eps, mini_batch_size, *states)


def chunk_titans_linear_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    b: Tensor,
    theta: Tensor,
    alpha: Tensor,
    eta: Tensor,
    eps: float = 1e-6,
    chunk_size: int = 16,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_chunk: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_titans_linear` with time before heads. No result depends on `use_chunk`."""
    options = (eps, chunk_size, initial_state, output_final_state)
    return in_pytorch(chunk_titans_linear, v, q, k, v, w, b, theta, alpha, eta, *options, head_first=False)
