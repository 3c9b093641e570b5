"""Built on the meta device and sharded over two processes, as large training runs do."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from fla.models import GatedDeltaNetForCausalLM
from tests.support.compare import assert_near
from tests.support.tiny_models import assert_fresh, left_mask, tokens, wide_config


def initialise_and_train(rank, meeting_file):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{meeting_file}", rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    with torch.device("meta"):
        model = GatedDeltaNetForCausalLM(wide_config())
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    torch.manual_seed(rank)
    model.post_init()
    assert_fresh(model)

    whole = GatedDeltaNetForCausalLM(wide_config())
    whole.load_state_dict({name: shard.full_tensor() for name, shard in model.state_dict().items()})
    torch.manual_seed(2)
    ids, mask = tokens(2, 12), left_mask([12, 7], 12)
    whole(ids, mask, labels=ids).loss.backward()
    model(ids[rank, None], mask[rank, None], labels=ids[rank, None]).loss.backward()
    actual = torch.cat([parameter.grad.full_tensor().flatten() for parameter in model.parameters()])
    assert_near(actual, torch.cat([parameter.grad.flatten() for parameter in whole.parameters()]), 1e-4)
    dist.destroy_process_group()


def test_sharded_initialisation_and_gradients(tmp_path):
    torch.multiprocessing.spawn(initialise_and_train, (tmp_path / "meeting",), nprocs=2)
