"""The learners' kernels on every target, against plain torch and its autograd."""

import math

import pytest
import torch
from torch.distributions import Categorical, Normal

from simulacrum.kernels import cpu
from simulacrum.kernels.library import policy, returns, training
from simulacrum.learn import ppo
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.engines import Autograd
from simulacrum.learn.native import NativeMLP
from simulacrum.learn.networks import MLP
from simulacrum.learn.normalisation import Normaliser
from simulacrum.learn.optimizer import Adam

from ..helpers import assert_same

N = 37
ACTION_HEADS = {
    "one choice": policy.ActionHead((3,)),
    "many choices": policy.ActionHead((11, *[2] * 9, 3)),
    "continuous": policy.ActionHead(continuous_dims=2),
    "mixed": policy.ActionHead((4,), 4),
}


def problem(action_head, n=N, device="cpu"):
    torch.manual_seed(0)
    mixed = bool(action_head.discrete_sizes and action_head.continuous_dims)
    envs = torch.arange(n) % 2 if mixed else None
    mask = None
    if action_head.discrete_sizes:
        mask = torch.cat(
            [(torch.rand(n, size) < 0.6).index_fill(1, torch.tensor(1), True) for size in action_head.discrete_sizes], 1
        )
        mask = mask & (envs == 0)[:, None] if mixed else mask
    scales = torch.tensor([1.0, 2.0, 0.5])[None, :, None].repeat(2, 1, max(1, action_head.continuous_dims))
    if mixed:
        scales[0], scales[1, :, 3] = 0, 0
    given = dict(
        head=torch.randn(n, action_head.width),
        rng_states=torch.arange(n) * 977,
        legal_mask=mask,
        env_ids=envs,
        action_start=torch.arange(max(1, len(action_head.discrete_sizes))) - 1 + mixed,
        action_scales=scales,
        discrete_actions=torch.zeros(n, len(action_head.discrete_sizes)).long(),
        continuous_actions=torch.zeros(n, action_head.continuous_dims),
        log_prob=torch.zeros(n),
    )
    return {name: x.to(device) if x is not None and x.numel() else None for name, x in given.items()}


def sample(p, action_head, greedy=False):
    policy.sample_actions(len(p["head"]), **p, action_head=action_head, greedy=greedy, advance_rng=True)
    return {name: x.cpu() for name, x in p.items() if x is not None}


def log_prob_and_entropy(head, p, action_head):
    log_prob = entropy = 0
    if action_head.discrete_sizes:
        parts = zip(
            head[:, : sum(action_head.discrete_sizes)].split(action_head.discrete_sizes, 1),
            p["legal_mask"].split(action_head.discrete_sizes, 1),
            strict=True,
        )
        for at, (logits, legal) in enumerate(parts):
            some = legal.any(1)
            distribution = Categorical(logits=logits.masked_fill(~legal & some[:, None], -math.inf))
            log_prob += (
                distribution.log_prob((p["discrete_actions"][:, at] - p["action_start"][at]).clamp(min=0)) * some
            )
            entropy += distribution.entropy() * some
    if action_head.continuous_dims:
        centre, half_range, initial_std = p["action_scales"][p.get("env_ids", torch.zeros(len(head)).long())].unbind(1)
        std = torch.where(
            half_range > 0, half_range * initial_std * head[:, action_head.continuous_dims :].clamp(-5, 2).exp(), 1
        )
        distribution = Normal(centre + half_range * head[:, : action_head.continuous_dims], std)
        log_prob += (distribution.log_prob(p["continuous_actions"]) * (half_range > 0)).sum(1)
        entropy += (distribution.entropy() * (half_range > 0)).sum(1)
    return log_prob, entropy


@pytest.mark.parametrize("action_head", ACTION_HEADS.values(), ids=ACTION_HEADS)
def test_sampling_and_the_policy_gradient(action_head, backend, request):
    expected = sample(problem(action_head), action_head)
    lanes_on = request.getfixturevalue("lanes_on")
    p = problem(action_head, device=lanes_on)
    drawn = sample(p, action_head)
    assert_same(drawn, expected, "every target gives the same bits")
    torch.testing.assert_close(drawn["log_prob"], log_prob_and_entropy(drawn["head"], drawn, action_head)[0])

    rows, advantage = torch.randperm(N), torch.randn(N, 1)
    head = (drawn["head"] + 0.2 * torch.randn_like(drawn["head"])).clamp(max=1.9).requires_grad_()
    log_prob, entropy = log_prob_and_entropy(head, drawn, action_head)
    ratio = (log_prob - drawn["log_prob"]).exp()
    normalised = (advantage[:, 0] - 0.25) * 2
    assert ((ratio - 1).abs() > 0.2).any() and ((ratio - 1).abs() < 0.2).any()
    (-torch.minimum(ratio * normalised, ratio.clamp(0.8, 1.2) * normalised) - 0.1 * entropy).sum().backward()
    head_gradient = torch.zeros_like(head, device=lanes_on)
    policy.policy_loss_gradient(
        N,
        head=head.detach()[rows].to(lanes_on),
        head_gradient=head_gradient,
        minibatch_rows=rows.to(lanes_on),
        legal_mask=p["legal_mask"],
        env_ids=p["env_ids"],
        action_start=p["action_start"],
        action_scales=p["action_scales"],
        discrete_actions=p["discrete_actions"],
        continuous_actions=p["continuous_actions"],
        old_log_prob=p["log_prob"],
        advantages=advantage.to(lanes_on),
        advantage_mean=torch.full((2, 1), 0.25, device=lanes_on),
        advantage_inverse_std=torch.full((2, 1), 2.0, device=lanes_on),
        action_head=action_head,
        clip=0.2,
        entropy_weight=0.1,
    )
    torch.testing.assert_close(head_gradient.cpu(), head.grad[rows], rtol=1e-4, atol=1e-5)


def test_draws_follow_their_distributions():
    n, action_head = 200_000, ACTION_HEADS["mixed"]
    p = problem(action_head, n)
    p["head"][:] = torch.tensor([1.0, 0.0, 2.0, -1.0, 0, 0, 0, 0])
    p["legal_mask"][::2] = torch.tensor([True, True, False, True])
    drawn = sample(p, action_head)
    shares = torch.bincount(drawn["discrete_actions"][::2, 0], minlength=4) / (n / 2)
    torch.testing.assert_close(shares, torch.tensor([1.0, 0.0, -math.inf, -1.0]).softmax(0), rtol=0, atol=0.006)
    assert_same(drawn["continuous_actions"][::2].argmax(1), drawn["discrete_actions"][::2, 0])
    continuous = drawn["continuous_actions"][1::2, :3]
    torch.testing.assert_close(continuous.mean(0), torch.tensor([3.0, 1.0, 5.0]), rtol=0, atol=0.015)
    torch.testing.assert_close(continuous.T.cov(), torch.eye(3), rtol=0, atol=0.02)
    first = drawn["discrete_actions"].clone()
    assert (sample(p, action_head)["discrete_actions"] != first).any()
    assert (sample(p, action_head, greedy=True)["discrete_actions"][::2] == 0).all()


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
    given = dict(
        rewards=torch.zeros(3, 2, 2),
        terminated=torch.zeros(3, 2, dtype=torch.bool),
        truncated=torch.zeros(3, 2, dtype=torch.bool),
        values=torch.zeros(4, 2, 2),
        final_values=torch.zeros(3, 2, 2),
        player=torch.tensor([[0, 0], [1, 1], [1, 1], [0, 0]]),
        final_player=torch.zeros(3, 2).long(),
        advantages=torch.zeros(3, 2, 2),
        value_targets=torch.zeros(3, 2, 2),
    )
    given["rewards"][2, 0] = torch.tensor([1.0, -1.0])
    given["terminated"][2, 0] = True
    given["truncated"][2, 1] = True
    given["final_values"][2, 1] = torch.tensor([0.5, -0.25])
    given["values"][3] = 100
    tensors = {name: x.to(lanes_on) for name, x in given.items()}
    returns.compute_gae(2, **tensors, steps=3, agents=1, reward_terms=2, gamma=1.0, gae_lambda=1.0)
    assert tensors["advantages"][..., 0].T.tolist() == [[1, -1, -1], [0.5, -0.25, -0.25]]


@pytest.mark.parametrize(("steps", "rows"), [(1, 1), (1, 50), (7, 1), (13, 29)])
def test_shuffle_is_a_permutation(steps, rows, lanes_on):
    orders = torch.empty((2, steps * rows), dtype=torch.int64, device=lanes_on)
    for key, order in enumerate(orders):
        training.shuffle(len(order), order=order, key=order.new_tensor([4 * key]), steps=steps, rows=rows)
    assert (orders.sort().values.cpu() == torch.arange(steps * rows)).all()
    assert steps * rows < 50 or (orders[0] == orders[1]).float().mean() < 0.2


def test_adam_equals_torch(lanes_on):
    ours, theirs = (MLP((3, 5, 2), 1.0, torch.Generator().manual_seed(0)).to(lanes_on) for _ in range(2))
    adam, stock = Adam([ours], 0.1, 5), torch.optim.Adam(theirs.parameters(), 0.1, eps=1e-5)
    step = adam.bind_step([4], 0.5, ProcessGroup(lanes_on))
    for update, size in enumerate((3, 0.01, 1)):
        adam.gradient.copy_(size * torch.randn(len(adam.gradient)))
        for parameter, part in zip(
            theirs.parameters(), adam.gradient.split([x.numel() for x in theirs.parameters()]), strict=True
        ):
            parameter.grad = part.view_as(parameter) / 4
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        stock.param_groups[0]["lr"] = 0.1 * (1 - update / 5)
        step()
        stock.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    adam.gradient[0] = math.inf
    step()
    assert not adam.is_finite()


def test_the_normaliser_keeps_each_env_apart(lanes_on):
    envs, x = torch.arange(64) % 2, torch.randn(64, 3).double() * 3 + 1e4
    x[envs == 1] *= 5
    x[:, 2] = 0.1
    normaliser = Normaliser(2, 3).to(lanes_on)
    update = normaliser.bind_update(
        x.to(lanes_on).split([2, 1], 1),
        env_ids=envs.to(lanes_on),
        steps=4,
        shuffle_key=envs[:1].to(lanes_on),
        process_group=ProcessGroup(lanes_on),
    )
    update()
    for env in range(2):
        std, mean = torch.std_mean(x[envs == env], 0, correction=0)
        torch.testing.assert_close(normaliser.mean[env].cpu(), mean.float())
        torch.testing.assert_close(normaliser.inverse_std[env].cpu(), torch.cat([1 / std[:2], torch.ones(1)]).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8, torch.int8, torch.bool, torch.int32])
def test_any_dtype_is_read_exactly(dtype, lanes_on):
    x = torch.tensor([[0, 1, 200, -3, 6e-8, -0.0, 0.333, math.inf if dtype.is_floating_point else 7]]).T
    x = (x if dtype.is_floating_point else x.long()).to(lanes_on, dtype)
    out, one = x.new_empty(x.shape, dtype=torch.float32), torch.ones((1, 1), device=lanes_on)
    training.normalise_observations(
        len(x),
        obs=x,
        mean=0 * one,
        inverse_std=one,
        features=out,
        width=1,
        shared_by=1,
        one_hot=range(0),
        clip=math.inf,
    )
    assert_same(out, x.float())


@pytest.mark.parametrize(("sizes", "tasks", "level"), [((4, 64, 64, 2), 0, "native"), ((7, 5, 33, 19), 3, "baseline")])
def test_the_native_network_equals_autograd(sizes, tasks, level, monkeypatch):
    monkeypatch.setenv("SIMULACRUM_CPU", level)
    network, results = MLP(sizes, 1.0, torch.Generator().manual_seed(0), tasks, 8), []
    inputs = torch.randn(3000, sizes[0])
    rows = torch.randperm(3000)[:2085]
    out_gradient = torch.randn(2085, sizes[-1])
    for engine, threads in ((Autograd, 1), (NativeMLP, 1), (NativeMLP, 3)):
        monkeypatch.setattr(cpu.threads, "allowed", lambda most, threads=threads: threads)
        out, gradient = torch.full((2, 2086, sizes[-1]), 7.0), torch.empty(sum(x.numel() for x in network.parameters()))
        made = engine(network)
        forward, backward = made.bind_passes(inputs, rows, out[0, :-1], out_gradient, gradient)
        for call in (forward, backward, made.bind_prediction(inputs, rows, out[1, :-1])):
            call()
        results.append((out, gradient))
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-3)
    assert_same(results[2], results[1], "threads change nothing")
