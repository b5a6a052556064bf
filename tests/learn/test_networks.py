"""Built-in and users' networks, with and without memory."""

import copy
import json

import gymnasium
import pytest
import torch
from gymnasium import spaces
from torch import nn

import simulacrum
from simulacrum.kernels import cpu
from simulacrum.learn import actor_critic, dqn, ppo
from simulacrum.learn.checkpoints import Checkpoint
from simulacrum.learn.config import DQNConfig, PPOConfig
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.engines import Autograd
from simulacrum.learn.loading import load_policy
from simulacrum.learn.memory import History
from simulacrum.learn.native import NativeRecurrent

from ..helpers import assert_same, run_python
from .games import TINY, Awkward, Body, Clock, Cue, Remembering, variant
from .test_ppo import Contest, Match

CPU = torch.device("cpu")
SMALL = TINY.replace(num_envs=12, horizon=6, hidden=16)


def idling():
    return gymnasium.vector.VectorWrapper(gymnasium.make_vec("CartPole-v1", 12, "sync", max_episode_steps=4))


# Each has its settings, and the keywords for `make`.
GAMES = {
    "one choice": ("cartpole", {}, {"max_steps": 4}),
    "continuous": ("pendulum", {}, {"max_steps": 4}),
    "a dict": (Match, {}, {"kind": "bits"}),
    "choices from 5": (Match, {}, {}),
    "a team": (Match, {"team": "fives,learner"}, {"kind": "team"}),
    "a shared view": (type("Contest", (Contest,), {"in_parts": True}), {}, {"kind": "team"}),
    "self-play": ("leduc", {"random_moves": 0.3}, {"max_steps": 3}),
    "mixed": (["cartpole", "pendulum"], {}, {"max_steps": 4}),
    "idle steps": (idling, {}, {}),
}


def learner_for(game, network, loss=None, **settings):
    source, own_settings, options = GAMES[game]
    env = simulacrum.make(idling()) if source is idling else simulacrum.make(source, 12, backend="torch", **options)
    learner = ppo.PPO(env, SMALL.replace(**own_settings, **settings).filled({}), ProcessGroup(CPU), network, loss)
    learner.start()
    return learner


def sharpened(learner):
    """A new policy is nearly uniform, whatever it is given. This one depends on its inputs."""
    generator = torch.Generator().manual_seed(0)
    learner.optimizer.weights += 0.2 * torch.randn(len(learner.optimizer.weights), generator=generator)
    learner.sync_weights()
    return learner


@pytest.mark.parametrize("network", ["mlp", "gru", "lstm", Body, Remembering])
@pytest.mark.parametrize("game", GAMES)
def test_an_update_sees_what_the_rollout_saw(game, network):
    """With no learning, every sample's probability and value come out again, across resets and between rollouts."""
    differences = []

    def compare(batch, config):
        log_ratio = batch.distribution.log_prob(batch.actions) - batch.old_log_prob
        differences.append(max(log_ratio.abs().max(), (batch.values - batch.old_values).abs().max()).item())
        return ppo.ppo_loss(batch, config)

    learner = sharpened(learner_for(game, network, compare, learning_rate=0.0))
    for _ in range(2):
        learner.advance()
    assert len(differences) == 4 and max(differences) < 1e-4


@pytest.mark.parametrize(
    ("game", "network"), [*((game, "mlp") for game in GAMES), ("self-play", Body), ("mixed", "gru")]
)
def test_the_kernels_give_the_gradient_of_the_loss_in_torch(game, network):
    gradients = []
    for loss in (None, ppo.ppo_loss):
        learner = sharpened(learner_for(game, network, loss, learning_rate=0.05, value_weight=0.7, entropy_weight=0.1))
        learner.advance()
        gradients.append(learner.optimizer.gradient)  # Of the second minibatch, where some ratios are clipped.
        assert learner.diagnostics()["clip_fraction"] > 0
    torch.testing.assert_close(*gradients, rtol=0, atol=2e-3 * float(gradients[0].abs().max()))


@pytest.mark.parametrize("network", ["mlp", "gru"])
@pytest.mark.parametrize("game", ["a dict", "a team"])
def test_narrow_observations_are_kept_as_they_are_and_train_alike(game, network, monkeypatch):
    cached = learner_for(game, network)
    monkeypatch.setattr(actor_critic.ActorCritic, "_keeps_features", lambda self: False)
    uncached = learner_for(game, network)
    for learner in (cached, uncached):
        learner.advance()
    assert cached.groups[0].features is not None and uncached.groups[0].features is None
    assert_same(uncached.shared_state(), cached.shared_state())


def test_a_large_rollout_of_bytes_is_not_copied_to_floats():
    rules = variant(observe=lambda self: self.t[:, None].expand(-1, 1000).to(torch.uint8))
    config = PPOConfig(num_envs=1024, horizon=32).filled({})
    learner = ppo.PPO(simulacrum.make(rules, 1024, backend="torch"), config, ProcessGroup(CPU))
    assert learner.rollout.seen["obs"].dtype == torch.uint8 and learner.groups[0].features is None


@pytest.mark.parametrize(("network", "level"), [("gru", "native"), ("lstm", "native"), ("gru", "baseline")])
def test_the_native_recurrent_network_equals_autograd(network, level, monkeypatch):
    monkeypatch.setenv("SIMULACRUM_CPU", level)
    module = sharpened(learner_for("continuous", network, hidden=32)).policy.actors[0]
    torch.manual_seed(0)
    steps, rows, chosen = 7, 300, torch.randperm(300)[:201]
    samples = (torch.arange(steps)[:, None] * rows + chosen).flatten()
    first_state = tuple(torch.randn_like(part) for part in module.initial_state(rows))
    history = History(steps, first_state, torch.rand(steps * rows) < 0.2, None)
    inputs, out_gradient = 3 * torch.randn(steps * rows, 3), torch.randn(len(samples), 3)
    results = []
    for engine, threads in ((Autograd, 1), (NativeRecurrent, 1), (NativeRecurrent, 3)):
        monkeypatch.setattr(cpu.threads, "allowed", lambda most, threads=threads: threads)
        out, one_step = torch.full((len(samples) + 1, 3), 7.0), torch.full((202, 3), 7.0)
        new_state = tuple(torch.full((202, 32), 7.0) for _ in first_state)
        gradient = torch.empty(sum(x.numel() for x in module.parameters()))
        made = engine(module)
        for call in made.bind_passes(inputs, samples, out[:-1], out_gradient, gradient, history):
            call()
        made.bind_prediction(inputs, chosen, one_step[:-1], first_state, tuple(x[:-1] for x in new_state))()
        results.append((out, gradient, one_step, new_state))
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=2e-4)
    assert_same(results[2], results[1], "threads change nothing")


@pytest.mark.parametrize("network", ["gru", Remembering])
def test_it_recalls_a_cue_with_default_settings(network):
    assert ppo.train(Cue, steps=400_000, episodes=1024, network=network).mean_return > 0.9


class Counts(nn.Module):
    """Its one feature is the number of observations that it has seen."""

    def __init__(self, observation_space):
        super().__init__()

    def initial_state(self, batch):
        return torch.zeros(batch, 1)

    def forward(self, obs, state):
        return state + 1, state + 1


def counting(env):
    learner = ppo.PPO(env, SMALL.replace(learning_rate=0.0, scale_rewards=False).filled({}), ProcessGroup(CPU), Counts)
    learner.policy.actors[0].heads.weight.data.fill_(1)
    learner.start()
    learner.advance()
    return learner


def test_a_truncation_is_valued_with_the_state_from_before_the_reset():
    learner = counting(simulacrum.make(Clock, 12, backend="torch"))
    (group,) = learner.groups
    assert group.values[:, 0, 0].tolist() == [3, 4, 1, 2, 3, 4, 1]
    assert group.final_values[learner.rollout.truncated].unique().tolist() == [5]


def test_each_seat_has_a_memory_of_its_own():
    rules = variant(
        max_steps=5,
        player_to_move=lambda self: self.t % 3 // 2,
        reward=lambda self, a: a[:, None].expand(-1, 2).float(),
    )
    env = simulacrum.make(rules, 12, backend="torch")
    learner = counting(env)
    assert learner.groups[0].values[:, 0, 0].tolist() == [2, 1, 3, 4, 1, 2, 1]
    assert learner.groups[0].final_values[learner.rollout.truncated].unique().tolist() == [2]

    policy, seen = learner.policy, []
    obs, info = env.reset(seed=0)
    for _ in range(4):
        seen.append(policy.value(obs, info)[0].item())
        obs, *_, info = env.step(policy(obs, info))
    assert seen == [1, 2, 1, 3]


def test_a_policy_remembers_until_it_is_reset():
    policy = counting(simulacrum.make(Clock, 12, backend="torch")).policy
    obs = torch.zeros(3, 1)
    policy(obs), policy(obs)
    policy.reset(torch.tensor([False, True, False]))
    assert policy.value(obs).tolist() == copy.deepcopy(policy).value(obs).tolist() == [3, 1, 3]
    policy.greedy = True
    policy(obs)
    assert policy.value(obs).tolist() == [4, 2, 4]
    with pytest.raises(ValueError, match=r"mask must have shape \[3\]"):
        policy.reset(torch.tensor([True, False]))
    policy.reset()
    assert policy.value(obs).tolist() == [1, 1, 1]


@pytest.mark.parametrize("network", ["gru", "lstm", Awkward])
def test_a_resumed_run_equals_an_unbroken_one_and_the_policy_loads(network, tmp_path):
    def keep_a_copy(progress):
        if progress.steps == 2 * 72:
            (tmp_path / "early").write_bytes((tmp_path / "run" / "checkpoint.safetensors").read_bytes())

    options = {"network": network, "backend": "torch"}
    before = torch.get_rng_state()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("simulacrum.learn.loop.SAVE_SECONDS", 0)
        patch.setattr("simulacrum.learn.loop._MAX_SAVING_FRACTION", 1e9)
        whole = ppo.train(Cue, SMALL.replace(steps=4 * 72), keep_a_copy, run_dir=tmp_path / "run", **options)
    assert torch.equal(torch.get_rng_state(), before) and Checkpoint.read(tmp_path / "early").steps == 72
    torch.manual_seed(5)
    resumed = ppo.train(Cue, resume=tmp_path / "early", **options)
    loaded = load_policy(tmp_path / "run", simulacrum.make(Cue, 3, backend="torch"), network)
    for policy in (resumed.policy, loaded):
        assert_same(dict(policy.state_dict()), dict(whole.policy.state_dict()))


def test_frozen_and_unused_parameters_stay_and_the_rest_learn():
    given = Awkward(spaces.Box(0, 1, (2,)))
    first = copy.deepcopy(given.state_dict())
    trained = ppo.train(Cue, SMALL.replace(steps=300), network=given, backend="torch").policy.actors[0].body
    changed = {name.partition(".")[0] for name, x in trained.state_dict().items() if not torch.equal(x, first[name])}
    assert changed == {"layer", "noise", "first"} and not trained.noise.training
    assert_same(dict(given.state_dict()), dict(first), "the module that was passed is left alone")


def test_a_checkpoint_never_runs_code_so_an_own_network_is_named_again(tmp_path):
    ppo.train(Clock, TINY, network=Body, run_dir=tmp_path, backend="torch")
    env = simulacrum.make(Clock, 2, backend="torch")
    for attempt in (lambda: load_policy(tmp_path, env), lambda: ppo.train(Clock, resume=tmp_path)):
        with pytest.raises(ValueError, match="name it again: network=Body"):
            attempt()
    with pytest.raises(ValueError, match="not the network that was trained"):
        load_policy(tmp_path, env, Remembering)
    edited = type("Body", (Body,), {"forward": lambda self, obs: self.layer(obs).relu()})
    with pytest.raises(ValueError, match="other code or values in network"):
        ppo.train(Clock, resume=tmp_path, network=edited, backend="torch")


def test_a_network_gets_normalised_observations_in_their_own_shapes():
    def observe(self):
        pixels = torch.full((self.n, 40, 40), 255, dtype=torch.uint8)
        return {"board": 1000 + self.t[:, None, None].expand(-1, 2, 3), "phase": self.t % 3 + 1, "pixels": pixels}

    space = spaces.Dict(
        board=spaces.Box(0, 2000, (2, 3), int),
        phase=spaces.Discrete(3, start=1),
        pixels=spaces.Box(0, 255, (40, 40), "u1"),
    )
    seen = []

    class Spy(Body):
        def forward(self, obs):
            seen.append(obs)
            return super().forward(obs)

    rules = variant(observe=observe, observation_space=space)
    policy = ppo.train(rules, TINY, network=Spy, backend="torch").policy
    policy(simulacrum.make(rules, 1, backend="torch").reset(seed=0)[0])
    assert seen[-1]["phase"].tolist() == [[1, 0, 0]] and seen[-1]["pixels"].unique().tolist() == [1]
    torch.testing.assert_close(seen[-1]["board"], torch.full((1, 2, 3), -1.5 / 1.25**0.5))


@pytest.mark.parametrize("shape", [(5, 5), (2, 6, 7), (6, 6, 3), (1, 1, 4), (40, 40)])
def test_the_cnn_takes_boards_and_grey_images(shape):
    def observe(self):
        return (self.t % 2 * 255).view(-1, *[1] * len(shape)).expand(-1, *shape).to(torch.uint8)

    rules = variant(observe=observe, reward=lambda self, actions: (actions == self.t % 2).float())
    network = None if shape == (40, 40) else "cnn"
    result = ppo.train(rules, SMALL.replace(steps=4000, gamma=0.0, episodes=64), network=network, backend="torch")
    channels = {(2, 6, 7): 2, (6, 6, 3): 3, (1, 1, 4): 4}.get(shape, 1)
    assert result.policy.actors[0].convolutions[0].in_channels == channels and result.mean_return > 3.5


def test_agents_that_share_a_view_are_told_apart_by_their_heads():
    config = PPOConfig(steps=60_000, num_envs=128, horizon=8, episodes=128, gamma=0.5, learning_rate=0.01)
    rules = type("Contest", (Contest,), {"in_parts": False})
    policy = ppo.train(rules, config, network=Body, kind="team", backend="torch").policy
    env = simulacrum.make(rules, 500, kind="team", backend="torch")
    obs, _ = env.reset(seed=0)
    assert (policy.distribution(obs).mode - 5 == env.state_dict()["shown"]).float().mean() > 0.9


def test_dqn_takes_a_feed_forward_network(tmp_path):
    config = DQNConfig(steps=4000, num_envs=8, warmup=100, batch_size=32, gamma=0.0, episodes=8, learning_rate=0.02)
    assert dqn.train(Clock, config, network=Body, run_dir=tmp_path, backend="torch").mean_return == 4
    policy = load_policy(tmp_path, simulacrum.make(Clock, 2, backend="torch"), Body)
    assert policy.value(torch.ones(2, 1)).tolist() == pytest.approx([1, 1], abs=0.05)
    assert policy.distribution(torch.ones(1, 1)).probs.tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="only feed-forward"):
        dqn.train(Clock, config, network="gru", backend="torch")


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ("rnn", "unknown network 'rnn': use one of mlp, cnn, gru, lstm"),
        ("cnn", "two or three axes"),
        (lambda space: 3, "must give an nn.Module"),
        (lambda space: nn.Flatten(0), r"must give features \[B, F\]"),
        (type("Layers", (Counts,), {"initial_state": lambda self, b: torch.zeros(1, b, 4)}), "with the batch first"),
        (type("Forgets", (Counts,), {"forward": lambda self, obs, state: obs}), r"return \(features, state\)"),
    ],
)
def test_a_bad_network_is_named(network, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ppo.train(Clock, TINY, network=network, backend="torch")


def test_the_command_takes_a_network_from_a_file_under_torchrun(tmp_path):
    source = "tests/learn/games.py"
    options = "--network", f"{source}:Awkward", "--num-envs", 9, "--minibatches", 2, "--episodes", 8, "--horizon", 4
    train = "-m", "simulacrum", "train", f"{source}:Cue", "--backend", "torch", *options, "--json"
    run_python(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        *train,
        "--steps",
        72,
        "--run-dir",
        tmp_path,
    )
    assert json.loads((tmp_path / "config.json").read_text())["processes"] == 2
    resumed = ppo.train(f"{source}:Cue", resume=tmp_path, steps=144, network=f"{source}:Awkward", backend="torch")
    assert resumed.steps == 144


@pytest.mark.parametrize("network", ["mlp", "gru", Body])
@pytest.mark.parametrize("game", [game for game in GAMES if game != "idle steps"])
def test_a_policys_distribution_and_value_are_those_that_it_trained_with(game, network):
    learner = sharpened(learner_for(game, network, learning_rate=0.0))
    policy, (group,) = learner.policy, learner.groups
    group.starts[-1] = True
    learner.collect()
    group.compute_values()
    seen = learner.rollout.seen_at(0)
    own = (slice(None), 1) if game == "a team" else ...
    actions = group.actor.all_actions[0].view_as(learner.rollout.actions[0])

    distribution = policy.distribution(seen["obs"], seen)
    log_prob = distribution.log_prob(actions)[own].flatten()
    torch.testing.assert_close(log_prob, group.actor.log_prob[0], rtol=1e-4, atol=1e-4)
    assert distribution.sample().shape == distribution.mode.shape == actions.shape and log_prob.requires_grad
    scale = policy.reward_normalisers[0].inverse_std[seen.get("env_id", 0), 0]
    value = policy.value(seen["obs"], seen)[own].flatten()
    torch.testing.assert_close(value * scale, group.values[0, :, 0], rtol=1e-4, atol=1e-4)


def test_a_value_is_in_the_games_own_rewards():
    rules = variant(reward=lambda self, actions: torch.full_like(self.t, 100), max_steps=1)
    policy = ppo.train(rules, TINY.replace(steps=6000, gamma=0.0, learning_rate=0.02), backend="torch").policy
    assert policy.value(torch.zeros(1, 1)).item() == pytest.approx(100, rel=0.02)
