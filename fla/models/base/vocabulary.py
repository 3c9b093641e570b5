"""Tables beside the embeddings that have a row for each token."""

import torch
from torch import nn


def follow_vocabulary(table: nn.Embedding, embeddings: nn.Module) -> None:
    """Gives `table` as many rows as a model's plain `embeddings` have. New tokens start at the mean of the others."""
    if type(embeddings) is nn.Embedding and (size := embeddings.num_embeddings) != table.num_embeddings:
        rows = table.weight.detach()
        rows = torch.cat([rows[:size], rows.mean(0).expand(max(size - len(rows), 0), -1)])
        table.weight, table.num_embeddings = nn.Parameter(rows, table.weight.requires_grad), size
