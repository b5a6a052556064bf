"""Random rules over the whole op table, fed extreme values, to look for a difference between backends.

python -m tests.random_programs FIRST_SEED LAST_SEED [BACKEND ...]

With no GPU, put `-m tests.emulated_gpu` after `python`, or name the simd backend alone.
"""

import math
import random
import sys
import warnings

import torch
from gymnasium import spaces
from torch.nn import functional as F

from simulacrum import BatchedEnv, rng
from simulacrum.backends.fused import FusedBackend, Fusion
from simulacrum.backends.simd import SimdKernel
from simulacrum.contract.actions import ActionSpec
from simulacrum.fuser.ir.nodes import dtype_interval
from simulacrum.fuser.passes.ranges import cells_of
from simulacrum.kernels import cpu
from simulacrum.kernels.gpu.definition import GpuTuning
from simulacrum.runtime.env import Env
from simulacrum.runtime.factory import describe
from simulacrum.support.devices import resolve_device

from .helpers import DEVICE_OF, assert_same, make

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
FLOATS = (torch.float32, torch.float64)
DTYPES = (*INTEGERS, *FLOATS, torch.bool)
NUMBERS = (
    0,
    1,
    -1,
    2,
    3,
    -7,
    8,
    31,
    63,
    64,
    100,
    127,
    0.0,
    -0.0,
    0.1,
    0.5,
    -2.5,
    1e-40,
    1e30,
    math.inf,
    math.nan,
    True,
)
SHAPES = ((), (), (1,), (3,), (3,), (2, 3), (3, 3), (70,), (9, 8))


def last_index(x, like):
    """Valid indices into the last axis of `like`, from any tensor."""
    return x.long() % like.shape[-1]


def first(x):
    return x.reshape(len(x), -1)[:, 0]


def rows(x):
    return torch.arange(len(x), device=x.device)


def nonzero(x):
    return x if not torch.is_tensor(x) or x.is_floating_point() else torch.where((x == 0) | (x == -1), 3, x)


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def picked_update(x, y):
    x, mask = x.clone(), first(y) > 0
    x[mask] += x[mask]
    return x


def picked_cells(x, y):
    x, mask = x.clone(), first(y) != 0
    x[rows(x)[mask], ..., last_index(first(y), x)[mask]] = 1
    return x


def in_place(x, y):
    x = x.clone()
    x[..., :1].mul_(first(y).to(x.dtype).view(-1, *[1] * (x.dim() - 1)))
    return x.add_(x)


UNARY = [
    *(
        getattr(torch, name)
        for name in [
            "abs",
            "neg",
            "sign",
            "floor",
            "ceil",
            "round",
            "trunc",
            "frac",
            "sqrt",
            "rsqrt",
            "reciprocal",
            "square",
            "sin",
            "cos",
            "tan",
            "asin",
            "acos",
            "atan",
            "exp",
            "expm1",
            "log",
            "log1p",
            "log2",
            "log10",
            "tanh",
            "sigmoid",
            "relu",
            "isnan",
            "isinf",
            "isfinite",
            "signbit",
            "nan_to_num",
            "logical_not",
            "bitwise_not",
        ]
    ),
    *(lambda x, dtype=dtype: x.to(dtype) for dtype in DTYPES),
    *(lambda x, power=power: x**power for power in (0, 2, 3, -1, 0.5, 1.7)),
    lambda x: x.round(decimals=1),
    lambda x: 2 ** (x.long() % 70),
    lambda x: x.clamp(-3, 100),
    lambda x: x.clamp(min=0.0),
    lambda x: x.clamp(max=1),
    lambda x: torch.bucketize(x.float().contiguous(), torch.tensor([-1.0, 0.0, 2.5], device=x.device)),
    lambda x: torch.isin(x, torch.tensor([0, 1, 7], device=x.device)),
    lambda x: F.one_hot(first(x).long() % 3, 3),
    *(
        lambda x, size=size, scale=scale, dtype=dtype: (torch.arange(size, device=x.device) ** 2 % 11 * scale).to(
            dtype
        )[x.long() % size]
        for size, scale, dtype in (
            (3, 0.1, torch.float64),
            (8, 1, torch.int64),
            (5, -0.3, torch.float32),
            (16, -3, torch.int8),
            (6, 2**40, torch.int64),
            (7, 999, torch.int32),
            (7, 1, torch.bool),
            (200, 20, torch.uint8),
            (4, 0.5, torch.float64),
        )
    ),
    lambda x: rng.draw_randint_torch(x.long(), 0, 1, 7),
    lambda x: rng.draw_uniform_torch(x.long(), 0, 1),
    lambda x: rng.draw_bernoulli_torch(x.long(), 0, 1, 0.3),
    lambda x: rng.draw_normal32_torch(x.long(), 0, 1),
    lambda x: rng.draw_permutation_torch(first(x).long(), 0, 1, 3),
]
ALONG_LAST_AXIS = [
    *(
        lambda x, name=name: getattr(x, name)(-1)
        for name in [
            "sum",
            "mean",
            "prod",
            "amax",
            "amin",
            "argmax",
            "argmin",
            "any",
            "all",
            "cumsum",
            "cumprod",
            "var",
            "softmax",
            "flip",
            "count_nonzero",
            "argsort",
        ]
    ),
    lambda x: x.max(-1).values,
    lambda x: x.min(-1, keepdim=True).indices,
    lambda x: x.norm(dim=-1),
    lambda x: torch.linalg.vector_norm(x, 1, -1),
    lambda x: F.normalize(x, dim=-1),
    lambda x: x.sum(tuple(range(1, x.dim()))),
    lambda x: x.sort(-1, descending=True).values,
    lambda x: x.float().sum(-1) + (x > 0).double().cumsum(-1)[..., -1] * 0.375,
    lambda x: x.topk(1, largest=False).indices,
    lambda x: x.roll(1, -1),
    lambda x: x[..., ::2],
    lambda x: x.flatten(1),
    lambda x: x.transpose(1, -1),
    lambda x: x.unbind(-1)[-1],
    lambda x: x.split(2, -1)[0],
    lambda x: F.pad(x, (1, 1), value=1)[..., 1:][..., -x.shape[-1] :],
    lambda x: x.tril() if x.dim() > 2 else x,
    lambda x: x @ x.transpose(-1, -2) if x.dim() > 2 else (x[:, None] @ x[:, :, None])[:, 0],
    lambda x: F.max_pool2d(x[:, None], 3, 1, 1)[:, 0],
    lambda x: assigned(x, (..., 0), 1),
    lambda x: assigned(x, x > 1, 0),
]
BINARY = [
    *(
        getattr(torch, name)
        for name in [
            "add",
            "sub",
            "mul",
            "div",
            "eq",
            "ne",
            "lt",
            "le",
            "gt",
            "ge",
            "minimum",
            "maximum",
            "atan2",
            "hypot",
            "copysign",
            "logical_and",
            "logical_or",
            "logical_xor",
            "bitwise_and",
            "bitwise_or",
            "bitwise_xor",
            "bitwise_left_shift",
            "bitwise_right_shift",
        ]
    ),
    lambda a, b: a + b,
    lambda a, b: b - a,
    lambda a, b: a * b,
    lambda a, b: b / a,
    lambda a, b: a << b,
    lambda a, b: a >> b,
    lambda a, b: a // nonzero(b),
    lambda a, b: a % nonzero(b),
    lambda a, b: b % nonzero(a),
    lambda a, b: torch.fmod(a, nonzero(b)),
    lambda a, b: torch.div(a, nonzero(b), rounding_mode="trunc"),
    lambda a, b: torch.add(a, b, alpha=3),
    lambda a, b: torch.where(a > b, a, b),
    lambda a, b: torch.where(a < 0, a, b),
    lambda a, b: torch.where(a == b, 1, a),
    lambda a, b: a.masked_fill(a != b, 2),
    lambda a, b: torch.stack([a, b], -1) if a.dim() < 3 else torch.cat([a, b], 1)[:, 1:-1],
]
INDEXED = [
    lambda x, y: x.gather(-1, last_index(first(y), x).view(-1, *[1] * (x.dim() - 1))),
    lambda x, y: x[rows(x), ..., last_index(first(y), x) - x.shape[-1]],
    lambda x, y: assigned(x, (rows(x), ..., last_index(first(y), x)), 0),
    lambda x, y: assigned(x.flatten(1), (rows(x), first(y).long() % x[0].numel()), first(y).to(x.dtype)).view(x.shape),
    lambda x, y: x.scatter(-1, last_index(x[..., :2], x), x.flip(-1)),
    lambda x, y: x.scatter_add(-1, last_index(x[..., :3], x), x),
    lambda x, y: x.gather(-1, last_index(x, x)),
    picked_update,
    picked_cells,
    in_place,
]


def extreme_values(dtype, shape, generator):
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        pool = [
            0.0,
            1.0,
            0.5,
            1.5,
            2.5,
            math.pi,
            info.max,
            info.tiny,
            info.tiny / 8,
            math.inf,
            math.nan,
            2.0**31,
            2.0**63,
        ]
        ordinary = torch.randn(shape, generator=generator, dtype=torch.float64) * 10
        pool += [-value for value in pool]
    else:
        info = torch.iinfo(dtype)
        pool = [0, 1, 2, 7, 8, 31, 32, 63, 64, info.max, info.max - 1, info.min, info.min + 1, max(-1, info.min)]
        ordinary = torch.randint(-200, 200, shape, generator=generator)
    special = torch.tensor(pool, dtype=dtype)[torch.randint(len(pool), shape, generator=generator)]
    return torch.where(torch.rand(shape, generator=generator) < 0.4, special, ordinary.to(dtype))


def aligned(a, b):
    """Lifts the operand with fewer axes, since broadcasting from the right would cross rows."""
    if not torch.is_tensor(b):
        return a, b
    rank = max(a.dim(), b.dim())
    return tuple(x.view(len(x), *[1] * (rank - x.dim()), *x.shape[1:]) for x in (a, b))


def random_rules(seed):
    """Fields named `wild` are loaded with extreme values. The others are drawn small, to exercise the narrowing."""
    choose = random.Random(seed)
    shapes = choose.sample(SHAPES if seed % 3 == 0 else SHAPES[:-2], 3)
    fields = {f"{'wild' if at % 2 else 'tame'}{at}": (choose.choice(DTYPES), choose.choice(shapes)) for at in range(6)}
    spans = {name: choose.choice([(0, 2), (0, 8), (-3, 7), (0, 256), (-128, 256), (-40000, 80000)]) for name in fields}
    recipe, updates, observed = [], {}, choose.choice(list(fields))

    class Random(BatchedEnv):
        action_space = choose.choice(
            [spaces.Discrete(5, start=-2), spaces.MultiDiscrete([2, 300, 3]), spaces.Box(-2, 2, (3,))]
        )
        max_steps = 2

        def _reset_instances(self, mask):
            for slot, (name, (dtype, shape)) in enumerate(fields.items()):
                index = torch.arange(math.prod(shape), device=self.device)
                drawn = rng.draw_randint_torch(self.keys[:, None], 0, slot, spans[name][1], index) + spans[name][0]
                drawn = drawn.to(dtype).view(self.n, *shape)
                setattr(self, name, torch.where(mask.view(-1, *[1] * len(shape)), drawn, getattr(self, name, drawn)))

        def values(self, actions):
            values = [actions, self.t, *self.state_tensors().values()]
            for function, operands in recipe:
                values.append(apply(function, operands, values))
            return values

        def _step_impl(self, actions):
            values = self.values(actions)
            for name, at in updates.items():
                setattr(self, name, values[at].to(fields[name][0]))
            extras = {f"value{at}": value for at, value in enumerate(values) if at >= 8}
            return values[-1], first(values[-2]) == 1, None, extras

        def observe(self):
            return getattr(self, observed)

        def state_tensors(self):
            return {name: getattr(self, name) for name in fields}

    def apply(function, operands, values):
        tensors = [values[x] if type(x) is int else x[0] for x in operands]
        return function(*(aligned(*tensors) if function in BINARY else tensors))

    rules = Random(5)
    rules._reset_instances(torch.ones(5, dtype=torch.bool))
    values = rules.values(ActionSpec.of(Random.action_space).sample(5))
    while len(recipe) < 12:
        family = choose.choice([UNARY, UNARY, BINARY, BINARY, BINARY, ALONG_LAST_AXIS, INDEXED])
        function, operands = choose.choice(family), [choose.randrange(len(values))]
        if family is BINARY and choose.random() < 0.4:
            operands.append([choose.choice(NUMBERS)])
        elif family in (BINARY, INDEXED):
            operands.append(choose.randrange(len(values)))
        subject = values[operands[0]]
        if family in (ALONG_LAST_AXIS, INDEXED) and subject.dim() < 2:
            continue
        try:  # Only what stock torch accepts, on these dtypes and shapes.
            value = apply(function, operands, values)
        except (RuntimeError, TypeError, IndexError, ValueError, OverflowError):
            continue
        if 0 < value[0].numel() <= 160 and value.dim() <= 3:
            recipe.append((function, operands)), values.append(value)
    for name, (_, shape) in fields.items():
        fitting = [at for at, value in enumerate(values) if value.shape[1:] == shape]
        if choose.random() < 0.6:
            updates[name] = choose.choice(fitting)
    return Random


def fused_envs(rules, seed, backends, n):
    """Built directly, to vary the tuning and the instruction set, and to hold any value in the wild fields."""
    choose, game = random.Random(seed), describe(rules)
    fusion = Fusion(game)
    wild = {name: spec.dtype for name, spec in game.fields.items() if name.startswith("wild")}
    limits = {cell: dtype_interval(dtype) for name, dtype in wild.items() for cell in cells_of(game, name)}
    for backend in backends:
        if backend == "simd":
            host = cpu.Machine.host()
            machine = choose.choice([host, host, cpu.Machine.level("baseline")]) if host.vector_bits > 128 else host
            kernel = SimdKernel(
                fusion, limits, cpu.CpuTuning(choose.choice([8, 8, 16, 32]), choose.choice([2, 4, 8]), 32), machine
            )
        else:
            from simulacrum.backends.triton import generated_kernel

            kernel = generated_kernel(fusion, n, limits, GpuTuning(32, 1, 32, choose.choice([1, 1, 1, 1, 4, 8])))
        yield Env(FusedBackend(kernel, n, resolve_device(DEVICE_OF[backend]), None), 0, None)


def check(seed, backends, n=32):
    rules, generator = random_rules(seed), torch.Generator().manual_seed(seed)
    n -= seed % 2 * 13
    eager, others = make(rules, n, "torch"), list(fused_envs(rules, seed, backends, n))
    expected = eager.reset(seed=seed)
    for env in others:
        assert_same(env.reset(seed=seed), expected, f"seed {seed}, {env.backend}, reset")
    for step in range(2):
        if step == 1:
            state = eager.state_dict()
            state |= {k: extreme_values(v.dtype, v.shape, generator) for k, v in state.items() if k.startswith("wild")}
            for env in (eager, *others):
                env.load_state_dict(state)
        actions = eager.sample_actions(generator)
        expected = eager.step(actions)
        for env in others:
            assert_same(env.step(actions.to(env.device)), expected, f"seed {seed}, {env.backend}, step {step}")
    for env in others:
        assert_same(env.state_dict(), eager.state_dict(), f"seed {seed}, {env.backend}, state")


def main(first_seed, last_seed, *backends):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    outcomes = {"equal": 0, "too large": 0, "failed": 0}
    for seed in range(int(first_seed), int(last_seed) + 1):
        try:
            check(seed, backends or ("simd", "triton"))
            outcomes["equal"] += 1
        except Exception as error:
            outcomes["too large" if "too large" in str(error) else "failed"] += 1
            print(f"{seed}: {type(error).__name__}: {str(error)[:400]}", flush=True)
        if seed % 100 == 99:
            print(outcomes, flush=True)
    print(outcomes)
    return outcomes["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
