"""The learners' kernels on every target, against plain torch and its autograd."""

import math

import pytest
import torch
from torch.distributions import Categorical, Normal

from simulacrum.kernels import cpu
from simulacrum.kernels.library import policy, returns, training
from simulacrum.learn import ppo
from simulacrum.learn.calls import run
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.engines import Autograd, Native
from simulacrum.learn.networks import MLP
from simulacrum.learn.optimizer import Adam
from simulacrum.learn.scaling import Scaler

from ..helpers import assert_same

N = 37
LAYOUTS = {
    "one choice": policy.ActionHead((3,)),
    "many choices": policy.ActionHead((11, *[2] * 9, 3)),
    "reals": policy.ActionHead(reals=2),
    "mixed": policy.ActionHead((4,), 4),
}


def problem(layout, n=N, device="cpu"):
    torch.manual_seed(0)
    mixed = bool(layout.choices and layout.reals)
    envs = torch.arange(n) % 2 if mixed else None
    mask = None
    if layout.choices:
        mask = torch.cat(
            [(torch.rand(n, size) < 0.6).index_fill(1, torch.tensor(1), True) for size in layout.choices], 1
        )
        mask = mask & (envs == 0)[:, None] if mixed else mask
    scales = torch.tensor([1.0, 2.0, 0.5])[None, :, None].repeat(2, 1, max(1, layout.reals))
    if mixed:
        scales[0], scales[1, :, 3] = 0, 0
    given = dict(head=torch.randn(n, layout.width), mask=mask, envs=envs, scales=scales)
    given |= dict(lowest=torch.arange(max(1, len(layout.choices))) - 1 + mixed, streams=torch.arange(n) * 977)
    given |= dict(
        choices=torch.zeros(n, len(layout.choices)).long(), reals=torch.zeros(n, layout.reals), log_prob=torch.zeros(n)
    )
    return {name: x.to(device) if x is not None and x.numel() else None for name, x in given.items()}


def sample(p, layout, greedy=False):
    names = ("head", "streams", "mask", "envs", "lowest", "scales", "choices", "reals", "log_prob")
    policy.sample(len(p["head"]), *map(p.get, names), layout=layout, greedy=greedy, advance=True)
    return {name: x.cpu() for name, x in p.items() if x is not None}


def log_prob_and_entropy(head, p, layout):
    log_prob = entropy = 0
    if layout.choices:
        parts = zip(
            head[:, : sum(layout.choices)].split(layout.choices, 1), p["mask"].split(layout.choices, 1), strict=True
        )
        for at, (logits, legal) in enumerate(parts):
            some = legal.any(1)
            distribution = Categorical(logits=logits.masked_fill(~legal & some[:, None], -math.inf))
            log_prob += distribution.log_prob((p["choices"][:, at] - p["lowest"][at]).clamp(min=0)) * some
            entropy += distribution.entropy() * some
    if layout.reals:
        centre, unit, usual = p["scales"][p.get("envs", torch.zeros(len(head)).long())].unbind(1)
        spread = torch.where(unit > 0, unit * usual * head[:, layout.reals :].clamp(-5, 2).exp(), 1)
        distribution = Normal(centre + unit * head[:, : layout.reals], spread)
        log_prob += (distribution.log_prob(p["reals"]) * (unit > 0)).sum(1)
        entropy += (distribution.entropy() * (unit > 0)).sum(1)
    return log_prob, entropy


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_sampling_and_slopes(layout, backend, request):
    expected = sample(problem(layout), layout)
    lanes_on = request.getfixturevalue("lanes_on")
    p = problem(layout, device=lanes_on)
    drawn = sample(p, layout)
    assert_same(drawn, expected, "every target gives the same bits")
    torch.testing.assert_close(drawn["log_prob"], log_prob_and_entropy(drawn["head"], drawn, layout)[0])

    rows, advantage = torch.randperm(N), torch.randn(N, 1)
    head = (drawn["head"] + 0.2 * torch.randn_like(drawn["head"])).clamp(max=1.9).requires_grad_()
    log_prob, entropy = log_prob_and_entropy(head, drawn, layout)
    ratio, gain = (log_prob - drawn["log_prob"]).exp(), (advantage[:, 0] - 0.25) * 2
    assert ((ratio - 1).abs() > 0.2).any() and ((ratio - 1).abs() < 0.2).any()
    (-torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain) - 0.1 * entropy).sum().backward()
    given = [x.to(lanes_on) for x in (head.detach()[rows], torch.zeros_like(head), rows)]
    scaling = [x.to(lanes_on) for x in (advantage, torch.full((2, 1), 0.25), torch.full((2, 1), 2.0))]
    tensors = map(p.get, ("mask", "envs", "lowest", "scales", "choices", "reals", "log_prob"))
    policy.policy_slopes(N, *given, *tensors, None, *scaling, layout=layout, clip=0.2, entropy_weight=0.1)
    torch.testing.assert_close(given[1].cpu(), head.grad[rows], rtol=1e-4, atol=1e-5)


def test_draws_follow_their_distributions():
    n, layout = 200_000, LAYOUTS["mixed"]
    p = problem(layout, n)
    p["head"][:], p["mask"][::2] = (
        torch.tensor([1.0, 0.0, 2.0, -1.0, 0, 0, 0, 0]),
        torch.tensor([True, True, False, True]),
    )
    drawn = sample(p, layout)
    shares = torch.bincount(drawn["choices"][::2, 0], minlength=4) / (n / 2)
    torch.testing.assert_close(shares, torch.tensor([1.0, 0.0, -math.inf, -1.0]).softmax(0), rtol=0, atol=0.006)
    assert_same(drawn["reals"][::2].argmax(1), drawn["choices"][::2, 0])
    reals = drawn["reals"][1::2, :3]
    torch.testing.assert_close(reals.mean(0), torch.tensor([3.0, 1.0, 5.0]), rtol=0, atol=0.015)
    torch.testing.assert_close(reals.T.cov(), torch.eye(3), rtol=0, atol=0.02)
    first = drawn["choices"].clone()
    assert (sample(p, layout)["choices"] != first).any()
    assert (sample(p, layout, greedy=True)["choices"][::2] == 0).all()


def test_advantages_by_hand(lanes_on):
    """Rows: goes on throughout, is truncated at the middle step, terminates at the middle step."""
    reward, value = torch.ones(3, 3), torch.full((3, 3), 2.0)
    final_value = torch.tensor([[2.0] * 3, [2.0, 8.0, math.nan], [4.0] * 3])
    terminated, truncated = torch.zeros(2, 3, 3, dtype=torch.bool)
    truncated[1, 1] = terminated[1, 2] = True
    result = ppo.advantages(
        *(x.to(lanes_on) for x in (reward, value, final_value, terminated, truncated)), gamma=0.5, lam=0.5
    )
    assert result.tolist() == [[0.0625, 0.75, -0.25], [0.25, 3.0, -1.0], [1.0, 1.0, 1.0]]


def test_credit_goes_to_the_right_seat(lanes_on):
    """Seat 1 moves twice running and loses. In the second row the game is cut there, with seat 0 to move."""
    player, final_player = torch.tensor([[0, 0], [1, 1], [1, 1], [0, 0]]), torch.zeros(3, 2).long()
    reward, values, final_values = torch.zeros(3, 2, 2), torch.zeros(4, 2, 2), torch.zeros(3, 2, 2)
    terminated, truncated = torch.zeros(2, 3, 2, dtype=torch.bool)
    reward[2, 0], final_values[2, 1], values[3] = torch.tensor([1.0, -1.0]), torch.tensor([0.5, -0.25]), 100
    terminated[2, 0] = truncated[2, 1] = True
    given = [
        x.to(lanes_on)
        for x in (reward, terminated, truncated, values, final_values, player, final_player, *torch.zeros(2, 3, 2, 2))
    ]
    returns.advantages(2, *given[:5], None, None, None, *given[5:], steps=3, seats=1, terms=2, gamma=1.0, lam=1.0)
    assert given[-2][..., 0].T.tolist() == [[1, -1, -1], [0.5, -0.25, -0.25]]


@pytest.mark.parametrize(("steps", "rows"), [(1, 1), (1, 50), (7, 1), (13, 29)])
def test_shuffle_is_a_permutation(steps, rows, lanes_on):
    orders = torch.empty((2, steps * rows), dtype=torch.int64, device=lanes_on)
    for key, order in enumerate(orders):
        training.shuffle(len(order), order, order.new_tensor([4 * key]), steps=steps, rows=rows)
    assert (orders.sort().values.cpu() == torch.arange(steps * rows)).all()
    assert steps * rows < 50 or (orders[0] == orders[1]).float().mean() < 0.2


def test_adam_equals_torch(lanes_on):
    ours, theirs = (MLP((3, 5, 2), 1.0, torch.Generator().manual_seed(0)).to(lanes_on) for _ in range(2))
    adam, stock = Adam([ours], 0.1, 5), torch.optim.Adam(theirs.parameters(), 0.1, eps=1e-5)
    step = adam.stepper([4], 0.5, ProcessGroup(lanes_on))
    for update, size in enumerate((3, 0.01, 1)):
        adam.gradient.copy_(size * torch.randn(len(adam.gradient)))
        for parameter, part in zip(
            theirs.parameters(), adam.gradient.split([x.numel() for x in theirs.parameters()]), strict=True
        ):
            parameter.grad = part.view_as(parameter) / 4
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        stock.param_groups[0]["lr"] = 0.1 * (1 - update / 5)
        run(step), stock.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    adam.gradient[0] = math.inf
    run(step)
    assert not adam.healthy()


def test_scaler_keeps_each_env_apart(lanes_on):
    envs, x = torch.arange(64) % 2, torch.randn(64, 3).double() * 3 + 1e4
    x[envs == 1] *= 5
    x[:, 2] = 0.1
    scaler = Scaler(2, 3).to(lanes_on)
    run(
        scaler.observer(
            list(x.to(lanes_on).split([2, 1], 1)), envs.to(lanes_on), 4, envs[:1].to(lanes_on), ProcessGroup(lanes_on)
        )
    )
    for env in range(2):
        spread, mean = torch.std_mean(x[envs == env], 0, correction=0)
        torch.testing.assert_close(scaler.centre[env].cpu(), mean.float())
        torch.testing.assert_close(scaler.scale[env].cpu(), torch.cat([1 / spread[:2], torch.ones(1)]).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8, torch.int8, torch.bool, torch.int32])
def test_any_dtype_is_read_exactly(dtype, lanes_on):
    x = torch.tensor([[0, 1, 200, -3, 6e-8, -0.0, 0.333, math.inf if dtype.is_floating_point else 7]]).T
    x = (x if dtype.is_floating_point else x.long()).to(lanes_on, dtype)
    out, one = x.new_empty(x.shape, dtype=torch.float32), torch.ones((1, 1), device=lanes_on)
    training.encode(len(x), x, None, None, 0 * one, one, out, width=1, sharing=1, one_hot=range(0), limit=math.inf)
    assert_same(out, x.float())


@pytest.mark.parametrize(("sizes", "tasks", "level"), [((4, 64, 64, 2), 0, "native"), ((7, 5, 33, 19), 3, "baseline")])
def test_the_native_network_equals_autograd(sizes, tasks, level, monkeypatch):
    monkeypatch.setenv("SIMULACRUM_CPU", level)
    network, results = MLP(sizes, 1.0, torch.Generator().manual_seed(0), tasks, 8), []
    inputs, rows, slopes = torch.randn(3000, sizes[0]), torch.randperm(3000)[:2085], torch.randn(2085, sizes[-1])
    for engine, threads in ((Autograd, 1), (Native, 1), (Native, 3)):
        monkeypatch.setattr(cpu.threads, "allowed", lambda most, threads=threads: threads)
        out, gradient = torch.full((2, 2086, sizes[-1]), 7.0), torch.empty(sum(x.numel() for x in network.parameters()))
        made = engine(network)
        run([*made.trainer(inputs, rows, out[0, :-1], slopes, gradient), made.predictor(inputs, rows, out[1, :-1])])
        results.append((out, gradient))
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-3)
    assert_same(results[2], results[1], "threads change nothing")
