"""MesaNet: each token reads the ridge regression of the values on the keys so far. For one head:

    C <- exp(g) C + beta k k^T;    S <- exp(g) S + beta k v^T;    o = S^T (C + Diag(lamb))^-1 q

q, k, v and o are [B, T, H, K], g and beta [B, T, H], `lamb` [H, K], and both states [N, H, K, K]. The inverse is
`max_CG_iteration` damped steps of conjugate gradients. The chunked form is differentiated as if they had converged, as
in the paper: the backward pass solves the same systems once more, and keeps no iteration.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla._compat.torch_internals import in_forward_ad, in_func_transform
from fla.kernels.args import Inputs
from fla.kernels.families.support import MAX_SIZE, has_own_kernels
from fla.ops.core.arguments import RecurrenceVariant, check_head_first, parse_qkv, state_parts
from fla.ops.core.custom_op import KernelOp, Op, may_be_differentiated
from fla.ops.core.dispatch import run
from fla.ops.core.linear_scan import allocate_state
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.segments import Sequences
from fla.ops.core.transforms import transformable_function
from fla.ops.core.value_dtype import any_value_dtype
from fla.ops.nn.l2norm import l2_normalize
from fla.utils.allocation import allocate_like
from fla.utils.checks import check_counts, check_optional, check_tensor
from fla.utils.hardware import uses_kernels
from fla.utils.precision import widen

__all__ = [
    "MESA_NET",
    "chunk_mesa_net",
    "mesa_net_decoding_one_step",
    "naive_mesa_net_decoding_one_step",
    "naive_mesa_net_exact",
]
_CHUNK = RecurrenceVariant("chunk_mesa_net")
_DAMPING = 1e-5
_GRADIENT_DAMPING = 1e-10  # for a gradient scaled to at most 1. A fixed damping would erase small ones.
Result = tuple[Tensor, Any, Any]


@any_value_dtype
def chunk_mesa_net(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    lamb: Tensor,
    h_kk_init: Tensor | None = None,
    h_kv_init: Tensor | None = None,
    output_final_state: bool = False,
    max_CG_iteration: int = 30,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    head_first: bool = False,
) -> Result:
    """Computes MesaNet's attention, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, K].
        g: Log decays [B, T, H].
        beta: Write strengths [B, T, H].
        lamb: The ridge [H, K].
        h_kk_init: The initial C [N, H, K, K], which must be symmetric. None means zero.
        h_kv_init: The initial S [N, H, K, K]. None means zero.
        max_CG_iteration: Steps of conjugate gradients.

    Returns:
        `(o, C, S)`: o is [B, T, H, K]. The states are None unless `output_final_state`.
    """
    check_head_first(head_first)
    x, _ = parse_qkv(_CHUNK.name, q, k, v, cu_seqlens, cu_seqlens_cpu=cu_seqlens_cpu)
    _check(x, g, beta, lamb, h_kk_init=h_kk_init, h_kv_init=h_kv_init)
    check_counts(0, max_CG_iteration=max_CG_iteration)
    q, k, v = x.q, x.k, x.v
    if not has_own_kernels(q, v):
        q, k, v = widen(q), widen(k), widen(v)
    if cu_seqlens is not None:
        sequences = Sequences(x.q, x.cu_seqlens)
        q, k, beta = sequences.used(q), sequences.used(k), sequences.used(beta[..., None])[..., 0]
    if use_qk_l2norm_in_kernel:
        q, k = l2_normalize(q), l2_normalize(k)
    system = [None if t is None else t.detach() for t in (k, g, beta, lamb, h_kk_init, cu_seqlens)]
    solution, h_kk = _SOLVE(q.detach(), *system, max_CG_iteration, False)
    # Beta weighs the values, so that both reads meet the very keys of the solve, and not rounded multiples of them.
    if may_be_differentiated(q, k, g, beta, lamb, h_kk_init):
        transposed = None if h_kk_init is None else h_kk_init.mT  # a state is read as C^T x, and the system is C x
        image, rough = _read(solution, k, _weigh(k, beta), g, transposed, cu_seqlens, output_final_state, -1.0)
        solution = _attach_gradient(q, image, lamb, solution, max_CG_iteration, *system)
        h_kk = h_kk + (rough - rough.detach()).mT if output_final_state else None
    o, h_kv = _read(solution, k, _weigh(v, beta), g, h_kv_init, cu_seqlens, output_final_state)
    return o.to(x.v.dtype), h_kk if output_final_state else None, h_kv


def mesa_net_decoding_one_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    lamb: Tensor,
    beta: Tensor,
    prev_h_kk: Tensor,
    prev_h_kv: Tensor,
    max_CG_iteration: int = 30,
) -> Result:
    """Computes one token of MesaNet's attention. Note that `lamb` comes before beta.

    Args:
        q: Queries [B, H, K].
        k: Keys [B, H, K].
        v: Values [B, H, K].
        g: Log decays [B, H].
        lamb: The ridge [H, K].
        beta: Write strengths [B, H].
        prev_h_kk: C [B, H, K, K].
        prev_h_kv: S [B, H, K, K].
        max_CG_iteration: Steps of conjugate gradients.

    Returns:
        `(o, C, S)`: o is [B, H, K].
    """
    return _decode(q, k, v, g, lamb, beta, prev_h_kk, prev_h_kv, max_CG_iteration, _DAMPING)


def naive_mesa_net_decoding_one_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    lamb: Tensor,
    beta: Tensor,
    prev_h_kk: Tensor,
    prev_h_kv: Tensor,
    max_CG_iteration: int = 30,
) -> Result:
    """`mesa_net_decoding_one_step`, except that the first guess is not damped."""
    return _decode(q, k, v, g, lamb, beta, prev_h_kk, prev_h_kv, max_CG_iteration, 0.0)


def naive_mesa_net_exact(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    lamb: Tensor,
    beta: Tensor,
    h_kk_init: Tensor | None = None,
    h_kv_init: Tensor | None = None,
    *,
    head_first: bool = False,
) -> Result:
    """`chunk_mesa_net` token by token in plain PyTorch, with an exact solve. Note that `lamb` comes before beta."""
    check_head_first(head_first)
    x, _ = parse_qkv("naive_mesa_net_exact", q, k, v)
    _check(x, g, beta, lamb, h_kk_init=h_kk_init, h_kv_init=h_kv_init)
    zeros = widen(x.v.new_zeros(x.state_shape(v_first=False)))
    h_kk, h_kv = (zeros if state is None else state.to(zeros) for state in (h_kk_init, h_kv_init))
    o = torch.empty_like(x.v)
    for t in range(q.shape[1]):
        h_kk, h_kv = _write(k[:, t], v[:, t], g[:, t], beta[:, t], h_kk, h_kv)
        o[:, t] = _times(h_kv, torch.linalg.solve(h_kk + lamb.diag_embed(), q[:, t, ..., None].to(zeros))[..., 0])
    return o, h_kk, h_kv


def _prompt(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    lamb: Tensor,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    max_CG_iteration: int = 30,
    decoding_iterations: int = 30,
) -> tuple[Tensor, Any]:
    """For layers: q and k are normalised, and the state is `(C, S)`."""
    h_kk, h_kv = state_parts(initial_state, "C", "S")
    o, *state = chunk_mesa_net(
        q, k, v, g, beta, lamb, h_kk, h_kv, output_final_state, max_CG_iteration, True, cu_seqlens
    )
    return o, tuple(state) if output_final_state else None


def _few_tokens(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    lamb: Tensor,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    max_CG_iteration: int = 30,
    decoding_iterations: int = 30,
) -> tuple[Tensor, Any]:
    if q.shape[1] != 1 or initial_state is None or cu_seqlens is not None:
        return _prompt(
            q,
            k,
            v,
            g,
            beta,
            lamb=lamb,
            initial_state=initial_state,
            output_final_state=output_final_state,
            cu_seqlens=cu_seqlens,
            max_CG_iteration=max_CG_iteration,
        )
    q, k, v, g, beta = (t[:, 0] for t in (l2_normalize(q), l2_normalize(k), v, g, beta))
    # Where the damping stalls depends on the start. Given a prompt's steps, a token starts from zero as a prompt does.
    damping = torch.inf if decoding_iterations == max_CG_iteration else _DAMPING
    h_kk, h_kv = state_parts(initial_state, "C", "S")
    o, *state = _decode(q, k, v, g, lamb, beta, h_kk, h_kv, decoding_iterations, damping)
    return o[:, None], tuple(state) if output_final_state else None


def _weigh(x: Tensor, beta: Tensor) -> Tensor:
    return (beta[..., None] * x).to(x.dtype)


def _read(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    keep: bool,
    scale: float = 1.0,
) -> tuple[Any, ...]:
    return run(_CHUNK, q, k, v, g, scale=scale, initial_state=state, output_final_state=keep, cu_seqlens=cu_seqlens)


def _solve(
    target: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    lamb: Tensor,
    first: Tensor | None,
    cu_seqlens: Tensor | None,
    steps: int,
    relative: bool,
) -> tuple[Tensor, Any]:
    """Returns the solutions and the final C. With `relative`, each target is first divided by its largest number."""
    damping = _GRADIENT_DAMPING if relative else _DAMPING
    if has_own_kernels(k, k):
        from fla.kernels.families import mesa_net as mesa

        return mesa.solve(target, k, g, beta, lamb, first, cu_seqlens, steps, damping, relative)
    written, ridge = _weigh(k, beta), lamb.to(k.dtype)
    reach = target.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(k.dtype).tiny) if relative else 1.0
    x = _descend(
        lambda p: _read(p, written, k, g, first, cu_seqlens, False)[0] + ridge * p, target / reach, steps, damping
    )
    return (x * reach).contiguous(), _read(k, written, k, g, first, cu_seqlens, True)[1]


class _Implicit(torch.autograd.Function):
    """Gives the solution x its gradient, from q + `image` - lamb x = 0, where `image` is -C x for a fixed x."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, image: Tensor, lamb: Tensor, x: Tensor, steps: int, *system: Any) -> Tensor:
        _save_system(ctx, (q, image, lamb, x, steps, *system), None)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor | None, ...]:
        x, *system = ctx.saved_tensors
        y, _ = _SOLVE(dx, *system, ctx.steps, True)
        d_lamb = -(y * x).sum((0, 1), dtype=torch.promote_types(y.dtype, torch.float32))
        return y, y, d_lamb, None, None, *(None for _ in system)


def _solution(q: Tensor, image: Tensor, lamb: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.clone()


def _save_system(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    _, _, _, x, ctx.steps, *system = inputs
    ctx.save_for_backward(x, *system)


def _attach_gradient(*inputs: Any) -> Tensor:
    is_transformed = not torch.compiler.is_compiling() and (in_func_transform() or in_forward_ad())
    return (_TransformableImplicit if is_transformed else _Implicit).apply(*inputs)


_TransformableImplicit = transformable_function("chunk_mesa_net", _solution, _save_system, _Implicit.backward)


def _check(x: Inputs, g: Tensor, beta: Tensor, lamb: Tensor, **states: Tensor | None) -> None:
    shape, device = x.q.shape, x.q.device
    for name, tensor, wanted in (("v", x.v, shape), ("g", g, shape[:3]), ("beta", beta, shape[:3])):
        check_tensor(name, tensor, wanted, device)
    check_tensor("lamb", lamb, shape[2:], device)
    for name, state in states.items():
        check_optional(name, state, x.state_shape(v_first=False), device)


def _decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    lamb: Tensor,
    beta: Tensor,
    h_kk: Tensor,
    h_kv: Tensor,
    steps: int,
    damping: float,
) -> Result:
    check_tensor("q", q, ("B", "H", "K"))
    square = (*q.shape, q.shape[2])
    for name, tensor, shape in (
        ("k", k, q.shape),
        ("v", v, q.shape),
        ("g", g, q.shape[:2]),
        ("lamb", lamb, q.shape[1:]),
        ("beta", beta, q.shape[:2]),
        ("prev_h_kk", h_kk, square),
        ("prev_h_kv", h_kv, square),
    ):
        check_tensor(name, tensor, shape, q.device)
    check_counts(0, max_CG_iteration=steps)
    h_kk, h_kv = _write(k, v, g, beta, widen(h_kk), widen(h_kv))
    system = h_kk + lamb.diag_embed()
    guess = q / (system.diagonal(dim1=-2, dim2=-1) + damping)
    residual = q - _times(system, guess)
    if uses_kernels(residual) and q.shape[2] <= MAX_SIZE and damping > 0 and not residual.requires_grad:
        change = _STEP(system, residual, steps, _DAMPING)
    else:
        change = _descend(lambda p: _times(system, p), residual, steps, _DAMPING)
    return _times(h_kv, guess + change).to(v.dtype), h_kk, h_kv


def _write(k: Tensor, v: Tensor, g: Tensor, beta: Tensor, h_kk: Tensor, h_kv: Tensor) -> tuple[Tensor, Tensor]:
    kept, key = widen(g).exp()[..., None, None], (beta[..., None] * widen(k))[..., None]
    return kept * h_kk + key * k[..., None, :], kept * h_kv + key * v[..., None, :]


def _descend(times: Callable[[Tensor], Tensor], residual: Tensor, steps: int, damping: float) -> Tensor:
    x, direction, size = torch.zeros_like(residual), residual, _dot(residual, residual)
    for _ in range(steps):
        image = times(direction)
        rate = size / (_dot(direction, image) + damping)
        x, residual = x + rate * direction, residual - rate * image
        size, before = _dot(residual, residual), size
        direction = residual + direction * (size / (before + damping))
    return x


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _times(matrix: Tensor, x: Tensor) -> Tensor:
    """matrix^T x, as a sum that autocast leaves in float32."""
    return (matrix * x[..., None]).sum(-2)


def _solve_fake(
    target: Tensor, k: Tensor, g: Tensor, beta: Tensor, lamb: Tensor, first: Any, cu_seqlens: Any, *_: Any
) -> Any:
    return allocate_like(k), allocate_state(k, cu_seqlens, k.shape[3])


def _allocate_change(system: Tensor, residual: Tensor, steps: int, damping: float) -> Tensor:
    return allocate_like(residual)


_SYSTEM = "Tensor k, Tensor g, Tensor beta, Tensor lamb, Tensor? first, Tensor? cu_seqlens"
_SOLVE = Op(
    "mesa_solve", f"(Tensor target, {_SYSTEM}, SymInt steps, bool relative) -> (Tensor, Tensor)", _solve, _solve_fake
)
_STEP = KernelOp("mesa_step", "families.mesa_net:step", _allocate_change)
MESA_NET = Recurrence(_prompt, recurrent=_few_tokens)
