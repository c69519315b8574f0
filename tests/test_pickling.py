import copy
import pickle

import pytest
import torch
from torch import nn

import ckptwrap
from ckptwrap import _pickling
from ckptwrap.wrapper import wrapper_of


class Controller(ckptwrap.LinearMemoryController):
    pass


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_wrapper_comes_back_equal(protocol):
    layer = ckptwrap.checkpoint_wrapper(nn.Linear(2, 2), keep="matmul", offload="cpu")
    again = pickle.loads(pickle.dumps(layer, protocol))
    assert wrapper_of(again) == wrapper_of(layer) is not None and torch.equal(again.weight, layer.weight)


def test_a_users_subclass_keeps_its_class():
    assert type(copy.deepcopy(Controller("1 MiB"))) is Controller


def test_a_tag_of_a_later_release_is_named():
    with pytest.raises(ValueError, match="'later', which this release of ckptwrap does not know"):
        _pickling.restore("later")
