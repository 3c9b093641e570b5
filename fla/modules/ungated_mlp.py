"""A feed-forward module with two matrices."""

from torch import Tensor, nn

from fla.modules.activations import ACT2FN

__all__ = ["UngatedMLP"]
ACTIVATIONS = ("sqrelu", "relu", "silu", "gelu")


class UngatedMLP(nn.Module):
    """Computes down_proj(activation(up_proj(x))) for `x` [..., hidden_size].

    Args:
        hidden_size: The width of the input and the output.
        intermediate_size: The width between the two projections.
        hidden_act: "sqrelu", "relu", "silu", or "gelu" in its tanh form.
    """

    def __init__(self, hidden_size: int, intermediate_size: int, hidden_act: str = "sqrelu") -> None:
        super().__init__()
        if hidden_act not in ACTIVATIONS:
            raise ValueError(f"`hidden_act` must be one of {ACTIVATIONS}, got {hidden_act!r}")
        if intermediate_size < 1:
            raise ValueError(f"`intermediate_size` must be positive, got {intermediate_size}")
        self.hidden_size, self.intermediate_size, self.hidden_act = hidden_size, intermediate_size, hidden_act
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Returns [..., D] for `x` [..., D]."""
        return self.down_proj(ACT2FN[self.hidden_act](self.up_proj(x)))
