import torch
import torch.nn.functional as F

from fla.linearization.teacher import mixer_of, replaced_layers, trace_mixers


@torch.no_grad()
def mixer_error(student, teacher, rows):
    """The new mixers' mean squared error, relative to that of an output of zero."""
    traces = trace_mixers(teacher, replaced_layers(student, teacher), rows)
    errors = [F.mse_loss(mixer_of(student, n)(x)[0], y) / y.square().mean() for n, (x, y) in traces.items()]
    return torch.stack(errors).mean().item()
