"""What a checkpoint holds at any moment."""

import pytest
import torch
from torch import nn

from hvdtrain.runtime.state.copying import copied_to_host
from hvdtrain.runtime.state.run_state import RunState


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state

    def summary_fields(self):
        return {"count": self.count}


def test_a_component_gets_what_was_saved_for_its_rank_and_a_new_one_starts_afresh():
    checkpoint = {"step": 3, "counter": 5, "ranks": [{"counter": 6}, {"counter": 7}]}
    assert RunState(checkpoint, rank=1, size=2).add("counter", Counter()).count == 7
    state = RunState(checkpoint, rank=1, size=3)
    assert [state.add(name, Counter()).count for name in ("new", "counter")] == [0, 5]
    assert state.summary_fields() == {"step": 3, "count": 5}


def test_what_is_set_aside_changes_only_with_the_commit():
    state = RunState()
    counter = state.add("counter", Counter())
    state.set_aside("counter")
    counter.count = 1
    assert state.state_dict()["counter"] == 0
    with state.committing():
        pass
    assert state.state_dict()["counter"] == 1


def test_a_change_that_failed_halfway_is_never_saved():
    state = RunState()
    with pytest.raises(KeyError), state.changing():
        raise KeyError
    assert not state.lock.halt(seconds=0)


def test_a_copy_holds_a_tensor_once_however_many_components_name_it():
    layer = nn.Linear(2, 2)
    copy = copied_to_host({"model": layer.state_dict(), "published": layer.state_dict(), "row": [layer.weight[0]]})
    layer.weight.data.zero_()
    assert copy["model"]["weight"] is copy["published"]["weight"] and copy["model"]["weight"].any()
    assert torch.equal(copy["row"][0], copy["model"]["weight"][0])
