"""Pipeline parallelism: each rank has some consecutive blocks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from fla.distributed.local import check_divides
from fla.layers.base.mixer import Mixer
from fla.models.base.causal_lm import CausalLM
from fla.models.base.decoder import Decoder


def check(model: Any, ranks: int) -> None:
    decoder, config = model.get_decoder(), model.config
    own_loss = (
        type(model).auxiliary_loss is not CausalLM.auxiliary_loss
        or type(decoder).auxiliary_loss is not Decoder.auxiliary_loss
    )
    mixers = [module for module in decoder.modules() if isinstance(module, Mixer)]
    given = {name for mixer in mixers for name in mixer.extra_outputs}
    taken = {name for mixer in mixers for name in mixer.extra_inputs}
    obstacles = {
        "passes more than the hidden states between blocks": type(decoder).run_layers is not Decoder.run_layers
        or given & taken,
        "gives its blocks the token ids": decoder.reads_token_ids,
        "has attention residuals (`attnres_block_size`)": config.attnres_block_size is not None,
        "has several `residual_streams`": config.residual_streams is not None,
        "ties its head to its embeddings": model.lm_head.weight is decoder.embeddings.weight,
        "has a balancing loss over all layers": own_loss or (config.moe or {}).get("aux_loss_scale"),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise ValueError(f"`pp` cannot split this {type(model).__name__}: it {obstacle}")
    check_divides(ranks, "pp", config, num_hidden_layers=len(decoder.layers))


class _Elsewhere(nn.Module):
    """Holds the place of another stage's block, so that parameters keep their names."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, tuple[()]]:
        return x, ()


def keep_stage(model: Any, stage: int, stages: int) -> None:
    """Before the last stage, the model's `logits` are the hidden states for the next one."""
    decoder = model.get_decoder()
    for index in range(len(decoder.layers)):
        if index * stages // len(decoder.layers) != stage:
            decoder.layers[index] = _Elsewhere()
    if stage > 0:
        decoder.embeddings = None
    if stage < stages - 1:
        model.lm_head = nn.Identity()
        setattr(decoder, decoder.norm_name, nn.Identity())
        decoder.output_scale = 1


class _Stage(nn.Module):
    def __init__(self, run: Callable[[int, Tensor], Tensor]) -> None:
        super().__init__()
        self.run = run

    def forward(self, x: Tensor, number: Tensor) -> Tensor:
        return self.run(int(number), x)


def run_schedule(run: Callable[[int, Tensor], Tensor], count: int, hidden: Tensor, device: Any, group: Any) -> Any:
    """Runs `count` micro-batches, and returns their losses on the last stage.

    `run(number, x)` gives a tensor like `hidden`, or on the last stage the loss as float32 [1].
    """
    first, last, numbers = group.rank() == 0, group.rank() == group.size() - 1, torch.arange(count, device="cpu")
    given = numbers[:1] if first else hidden
    result = hidden.new_empty(1, dtype=torch.float32).requires_grad_(hidden.requires_grad) if last else hidden
    stage = PipelineStage(_Stage(run), group.rank(), group.size(), device, (given,), (result,), group=group)
    learns = torch.is_grad_enabled()
    kind = Schedule1F1B if learns and count >= group.size() else ScheduleGPipe
    schedule = kind(stage, count, (lambda loss, _: loss.sum()) if learns else None, scale_grads=False)
    return schedule.step(*[numbers] * first, number=numbers, target=numbers if last else None)
