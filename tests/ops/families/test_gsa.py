"""The state of gated slot attention and of ABC."""

from torch.testing import assert_close

from fla import ops
from tests.ops.families import cases_composed
from tests.ops.families.support import exact
from tests.ops.families.table import BY_NAME


def test_slot_attention_with_two_parts_of_a_state_starts_its_softmax_afresh():
    sample = exact(BY_NAME["abc"], length=9)
    o, state = ops.chunk_abc(**sample.tokens, initial_state=tuple(sample.state[:2]), output_final_state=True)
    assert_close((o, list(state)), cases_composed.gsa(sample.state[:2], **sample.tokens))
    assert ops.chunk_abc(**sample.tokens)[1] is None and ops.chunk_gsa(**sample.tokens)[1] == [None, None]
