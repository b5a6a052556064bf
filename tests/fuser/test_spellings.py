"""Every way to write a cast, an overlapping copy or a search has one meaning, on the torch backend and in a kernel."""

import copy
import math

import pytest
import torch
from gymnasium.spaces import Discrete

from simulacrum import BatchedEnv

from ..helpers import make

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct")

WILD = [math.inf, -math.inf, math.nan, 300.7, -2.5]
AS_BYTES = [255, 0, 0, 255, 0]
AS_LONGS = [2**63 - 1, -(2**63), 0, 300, -2]


def written(x, write):
    target = torch.zeros_like(x, dtype=torch.int64)
    write(target)
    return target


def changed(x, change):
    x = x.isfinite() * 0 + torch.arange(1, 6)
    change(x)
    return x


def through_bits(x):
    x = x.isfinite() * 0 + torch.arange(1.0, 6)
    bits = x.view(torch.int32)
    bits += 1 << 23
    x += 1
    return x + (bits > 0)


def deep_copied(x):
    x = x.clone()
    before = copy.deepcopy({"x": x})["x"]
    x.zero_()
    return before[:, 3:]


UNSORTED = torch.tensor([5.0, 1.0, math.nan, 0.0, 400.0, -9.0])
CASES = {
    "type_of_a_class": (lambda x: x.type(torch.ByteTensor), AS_BYTES),
    "type_of_a_name": (lambda x: x.type("torch.LongTensor"), AS_LONGS),
    "python_int": (lambda x: x.to(int), AS_LONGS),
    "device_and_dtype": (lambda x: x.to("cpu", torch.uint8), AS_BYTES),
    "tensor": (lambda x: torch.tensor(x, dtype=torch.long), AS_LONGS),
    "as_tensor": (lambda x: torch.as_tensor(x, dtype=int), AS_LONGS),
    "asarray": (lambda x: torch.asarray(x, dtype=torch.uint8), AS_BYTES),
    "new_tensor": (lambda x: x.isnan().long().new_tensor(x), AS_LONGS),
    "sum": (lambda x: x[..., None].sum(2, dtype=torch.long), AS_LONGS),
    "prod": (lambda x: x[..., None].prod(2, dtype=torch.uint8), AS_BYTES),
    "cumsum": (lambda x: x[..., None].cumsum(2, dtype=torch.long)[..., 0], AS_LONGS),
    "copy": (lambda x: written(x, lambda target: target.copy_(x)), AS_LONGS),
    "item": (lambda x: written(x, lambda target: target.__setitem__(..., x)), AS_LONGS),
    "shift": (lambda x: changed(x, lambda h: h.__setitem__((..., slice(1, None)), h[:, :-1])), [1, 1, 2, 3, 4]),
    "shift_by_copy": (lambda x: changed(x, lambda h: h[:, 1:].copy_(h[:, :-1])), [1, 1, 2, 3, 4]),
    "add_a_neighbour": (lambda x: changed(x, lambda h: h[:, 1:].__iadd__(h[:, :-1])), [1, 3, 5, 7, 9]),
    "subtract_the_first": (lambda x: changed(x, lambda h: h.sub_(h[:, :1])), [0, 1, 2, 3, 4]),
    "out": (lambda x: changed(x, lambda h: torch.mul(h[:, :-1], 2, out=h[:, 1:])), [1, 2, 4, 6, 8]),
    "scatter": (lambda x: changed(x, lambda h: h.scatter_(1, h[:, :4], h[:, :4])), [1, 1, 2, 3, 4]),
    "bits": (through_bits, [4, 6, 8, 10, 12]),
    "deepcopy": (deep_copied, [torch.tensor(300.7).item(), -2.5]),
    "unsorted_table": (lambda x: torch.bucketize(x, UNSORTED), torch.bucketize(torch.tensor(WILD), UNSORTED).tolist()),
    "unsorted_state": (
        lambda x: torch.searchsorted(x, x.flip(1), right=True),
        torch.searchsorted(torch.tensor(WILD), torch.tensor(WILD[::-1]), right=True).tolist(),
    ),
}


class Spellings(BatchedEnv):
    action_space = Discrete(2)

    def _reset_instances(self, mask):
        wild = torch.tensor(WILD).expand(self.n, -1)
        self.x = torch.where(mask[:, None], wild, getattr(self, "x", wild))

    def _step_impl(self, actions):
        return actions.float(), self.t < 0, None, {name: spelling(self.x) for name, (spelling, _) in CASES.items()}

    def observe(self):
        return self.x

    def state_tensors(self):
        return {"x": self.x}


@pytest.mark.parametrize("backend", ["torch", "simd"])
def test_each_has_the_stated_value(backend):
    env = make(Spellings, 40, backend)
    env.reset(seed=0)
    info = env.step(env.sample_actions()).info
    assert {name: info[name][-1].tolist() for name in CASES} == {name: value for name, (_, value) in CASES.items()}
