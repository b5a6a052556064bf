from fractions import Fraction
from itertools import permutations

import pytest
import torch
from gymnasium import spaces

import simulacrum
from simulacrum.envs import registry
from simulacrum.learn import ppo

from ..helpers import assert_same, make
from .test_board_references import DRAWN_GAME

GAMES = ["connect_four", "leduc"]


def branched(name, state, mask):
    """An env with a row for each legal action of each state, the states' rows, and those actions."""
    parents, actions = mask.nonzero().unbind(1)
    env = make(name, len(parents), "simd")
    env.load_state_dict({k: x if k[0] == "_" else x[parents] for k, x in state.items()})
    return env, parents, actions.contiguous()


def rows_of(state, rows):
    return {k: x if k[0] == "_" else x[rows] for k, x in state.items()}


def test_connect_four_counts_through_ply_7():
    env = make("connect_four", 1, "simd")
    mask, state, found = env.reset(seed=0)[1]["legal_mask"], env.state_dict(), []
    ways = torch.ones(1, dtype=torch.int64)
    for _ in range(7):
        env, parents, actions = branched("connect_four", state, mask)
        step = env.step(actions)
        planes = (step.info["final_obs"].flatten(1, 2).long() << torch.arange(42)[:, None]).sum(1)
        boards, kind = (planes[:, 0] * 1_000_003 + planes[:, 1] * 998_244_353).unique(return_inverse=True)
        one = torch.zeros_like(boards).scatter(0, kind, torch.arange(len(kind)))
        assert (planes[one][kind] == planes).all()
        ways, over = torch.zeros_like(boards).index_add(0, kind, ways[parents]), step.terminated[one]
        found.append((len(boards), int(over.sum()), int(ways.sum()), int(ways[over].sum())))
        state, mask, ways = rows_of(env.state_dict(), one[~over]), step.info["legal_mask"][one[~over]], ways[~over]
    assert [x[0] for x in found] == [7, 49, 238, 1120, 4263, 16422, 54859]
    assert [x[1] for x in found] == [0] * 6 + [728] and found[-1][2:] == (823536, 13032)


def test_leducs_whole_tree():
    env = make("leduc", 120, "simd")
    obs, info = env.reset(seed=0, state={"cards": torch.tensor(list(permutations(range(6), 3)))})
    state, mask, odds = env.state_dict(), info["legal_mask"], torch.full((120,), 120)
    seen, mean, square = set(), Fraction(0), Fraction(0)
    while len(mask):
        seen |= set(map(tuple, obs.tolist()))
        env, parents, actions = branched("leduc", state, mask)
        step, odds = env.step(actions), (odds * mask.sum(1))[parents]
        assert not step.reward.sum(1).any()
        for reward, one_in in zip(
            step.reward[step.terminated, 0].tolist(), odds[step.terminated].tolist(), strict=True
        ):
            mean, square = mean + Fraction(reward) / one_in, square + Fraction(reward**2) / one_in
        on = ~step.terminated
        state, mask, odds, obs = rows_of(env.state_dict(), on), step.info["legal_mask"][on], odds[on], step.obs[on]
    assert (len(seen), mean, square) == (288, Fraction(-5, 64), Fraction(6519, 320))


def test_the_opponents_card_changes_nothing_that_the_mover_is_given():
    env, twin, generator = make("leduc", 300, "simd"), make("leduc", 300, "simd"), torch.Generator().manual_seed(0)
    env.reset(seed=0)

    def given(env):
        scripted = [env.scripted_actions(name, seeds=torch.arange(300)) for name in env.scripted_players]
        return env.observe(), env.situation(), env.legal_actions(), scripted

    for _ in range(8):
        state = env.state_dict()
        cards, hidden = (
            state["cards"],
            [1 - state["to_move"], torch.where(state["round"] == 0, 2, 1 - state["to_move"])],
        )
        for place in hidden:
            free = (torch.arange(6)[:, None] != cards[:, None]).all(-1)
            cards.scatter_(1, place[:, None], torch.multinomial(free.float(), 1, generator=generator))
        twin.load_state_dict(state)
        assert (cards != env.state_dict()["cards"]).any(1).float().mean() > 0.6
        assert_same(given(twin), given(env))
        actions = env.sample_actions(generator)
        ours, theirs = env.step(actions), twin.step(actions)
        assert_same(*(x.info["final_obs"][ours.terminated] for x in (ours, theirs)))


@pytest.mark.parametrize("name", GAMES)
def test_metadata_and_context_equal_the_reference(name):
    env, reference = make(name, 24, "simd"), registry.load(registry.GAMES[name].reference)()
    env.reset(seed=0)
    for _ in range(22):
        ids, offsets, metadata, context = env.legal_actions()
        state, expected = env.state_dict(), []
        for row in range(24):
            own = reference.from_json({k: x[row].tolist() for k, x in state.items() if k[0] != "_"})
            expected += [
                reference.action_context(own, action) for action in ids[offsets[row] : offsets[row + 1]].tolist()
            ]
        assert context.tolist() == expected and context.dtype == torch.int32
        assert_same(metadata, context[:, : metadata.shape[1]].contiguous())
        env.step(env.sample_actions())
    assert env.describe_action(2) == {"leduc": "raise", "connect_four": "drop in column 2"}[name]


def test_a_full_board_is_a_draw():
    env = make("connect_four", 1, "simd")
    env.reset(seed=0)
    steps = [env.step(torch.tensor([int(column)])) for column in DRAWN_GAME]
    assert [bool(step.terminated) for step in steps] == [False] * 41 + [True]
    assert_same(steps[-1].reward, torch.zeros(1, 2))


def test_scripted_players():
    env = make("connect_four", 2, "simd")
    env.reset(seed=0)
    for moves in ([0, 0], [6, 6], [0, 1], [6, 6], [0, 5], [6, 6]):
        env.step(torch.tensor(moves))
    assert [env.scripted_actions(x).tolist() for x in ("first", "centre", "greedy")] == [[0, 0], [3, 3], [0, 6]]
    assert env.scripted_actions("greedy", rows=[1]).tolist() == [6]
    with pytest.raises(ValueError, match="no player 'clever'; it has: uniform, first"):
        env.scripted_actions("clever")
    many = make("connect_four", 2000, "simd")
    assert simulacrum.score(many, ["uniform", "greedy"]).wins(1).mean > 0.9
    assert simulacrum.score(many, "uniform").wins(0).mean == pytest.approx(0.5575, abs=0.05)


class Shelves(simulacrum.BatchedEnv):
    """A user's game with a mask and no turns: fill two of many places at a time."""

    max_steps = 3

    def __init__(self, n, *, sizes=(70, 3), **base):
        super().__init__(n, **base)
        self.action_space, self.sizes = spaces.MultiDiscrete(sizes, start=[-2, 0]), list(sizes)
        self.free = self.t.new_zeros((n, sum(sizes)), dtype=torch.bool)
        self.player = self.t.new_zeros(n)  # Only a method of a hook's name is a hook.

    def _reset_instances(self, mask):
        self.free = self.free | mask[:, None]

    def _step_impl(self, actions):
        places = torch.arange(sum(self.sizes))
        self.free = self.free & (places != actions[:, :1] + 2) & (places != actions[:, 1:] + self.sizes[0])
        return actions.sum(1), self.t < 0

    def observe(self):
        return self.t

    def legal_mask(self):
        return self.free

    def state_tensors(self):
        return {"free": self.free}


@pytest.mark.parametrize("rules", [*GAMES, Shelves])
def test_every_backend_agrees_and_refuses_illegal_actions(rules, backend, no_first_use_check):
    env, truth = make(rules, 37, backend), make(rules, 37, "torch")
    assert_same(env.reset(seed=0), truth.reset(seed=0))
    generator, ended = torch.Generator().manual_seed(0), 0
    for step in range(29):
        if step == 25:
            env.load_state_dict(truth.state_dict())
        actions = truth.sample_actions(generator)
        expected = truth.step(actions)
        assert_same(env.step(actions.to(env.device)), expected, f"step {step}")
        ended += int((expected.terminated | expected.truncated).sum())
    assert ended and not expected.info["legal_mask"].all()

    row, place = (~expected.info["legal_mask"]).nonzero()[0].tolist()
    actions = truth.sample_actions()
    actions.view(37, -1)[row, 0] = place - 2 * (rules is Shelves)
    with pytest.raises(ValueError, match=f"row {row}: .* is not legal"):
        env.step(actions.to(env.device)), env.check()
    if env.device.type == "cpu":
        assert_same(env.state_dict(), truth.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["torch", "triton"])
def test_on_a_gpu_an_illegal_row_stays_as_it_was(kind):
    env = simulacrum.make("leduc", 3, device="cuda", backend=kind)
    obs, info = env.reset(seed=0)
    step = env.step(torch.tensor([1, 0, 2], device=env.device))
    assert_same([step.obs[1], step.info["legal_mask"][1]], [obs[1], info["legal_mask"][1]])
    assert step.info["player"].tolist() == [1, 0, 1] and not step.terminated.any() and not step.reward.any()
    with pytest.raises(ValueError, match=r"row 1: 0 is not legal there. That was in an earlier step"):
        env.check()


def test_validate_catches_a_wrong_mask():
    class Generous(registry.rules_named("leduc")):
        def legal_mask(self):
            return super().legal_mask() | (torch.arange(3) == 0)

    with pytest.raises(simulacrum.ValidationError, match="legal_mask"):
        simulacrum.validate(Generous, reference=registry.GAMES["leduc"].reference, only="reference", steps=5)


@pytest.mark.parametrize("first", [1, 0])
def test_a_player_beyond_the_seats_is_named(first):
    class Miscounted(registry.rules_named("leduc")):
        def player_to_move(self):
            return 2 * self.to_move if first == 0 else self.to_move + 2

    for use in (lambda: simulacrum.validate(Miscounted, steps=3), lambda: ppo.train(Miscounted, backend="torch")):
        with pytest.raises(ValueError, match=r"player_to_move\(\) gave 2, but its seats are 0 to 1"):
            use()
