"""The env API, on every backend."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

import simulacrum
from simulacrum import invariant, rng
from simulacrum.envs.forager import Forager
from simulacrum.support.tensors import leaves

from ..helpers import BACKENDS, assert_same, make, play, random_actions, run_python

SHORT = {"step_limit": 3}


@pytest.fixture
def env(backend):
    env = make("forager", 5, backend, **SHORT)
    env.reset(seed=0)
    return env


def zeros(env, dtype=torch.int64):
    return torch.zeros(env.num_envs, dtype=dtype, device=env.device)


def fields(env):
    return {name: tensor.cpu() for name, tensor in env.state_dict().items() if not name.startswith("_")}


def rows(tensors, chosen):
    return {name: tensor[chosen] for name, tensor in tensors.items()}


class TestEpisodes:
    def test_a_finished_row_shows_both_observations(self, env):
        *early, last = play(env, random_actions(env, 3))
        for step in early:
            assert_same(step.obs, step.info["final_obs"])
        assert last.terminated.all()
        assert (last.info["final_obs"][:, 4] == 1).all() and (last.obs[:, 4] == 0).all()
        assert fields(env)["episodes"].tolist() == [1] * 5

    @pytest.mark.parametrize(("max_steps", "step_limit", "flags"), [(2, 9, (0, 1)), (9, 2, (1, 0)), (2, 2, (1, 1))])
    def test_limits(self, backend, max_steps, step_limit, flags):
        env = make("forager", 1, backend, max_steps=max_steps, step_limit=step_limit)
        env.reset(seed=0)
        seen = [(step.terminated.item(), step.truncated.item()) for step in play(env, random_actions(env, 4))]
        assert seen == [(0, 0), flags, (0, 0), flags]

    @pytest.mark.parametrize("chosen", [[0, 0, 0, 0, 0], [1, 0, 0, 1, 0], [1, 1, 1, 1, 1]])
    def test_masked_reset(self, env, chosen):
        mask = torch.tensor(chosen, dtype=torch.bool)
        previous = env.step(zeros(env)).obs.cpu()
        before = fields(env)
        obs = env.reset(mask=mask)[0].cpu()
        assert_same(rows(fields(env), ~mask), rows(before, ~mask))
        assert_same(obs[~mask], previous[~mask])
        assert fields(env)["episodes"].tolist() == chosen
        assert (fields(env)["t"][mask] == 0).all()

    def test_masked_reset_with_a_seed(self, env):
        mask, fresh = torch.tensor([0, 1, 0, 0, 1]).bool(), make("forager", 5, "torch", **SHORT)
        fresh.reset(seed=7)
        play(env, random_actions(env, 4))
        before = fields(env)
        env.reset(seed=7, mask=mask)
        assert_same(rows(fields(env), mask), rows(fields(fresh), mask))
        assert_same(rows(fields(env), ~mask), rows(before, ~mask))

    def test_reset_without_a_seed(self, backend):
        one, other = make("forager", 5, backend, **SHORT), make("forager", 5, backend, **SHORT)
        one.reset(), other.reset()
        first = fields(one)
        assert set(first["seeds"].tolist()).isdisjoint(fields(other)["seeds"].tolist())
        one.reset()
        assert_same(fields(one)["seeds"], first["seeds"])
        assert fields(one)["episodes"].tolist() == [1] * 5
        assert not torch.equal(fields(one)["berries"], first["berries"])


class TestSeeds:
    def test_shards_equal_the_whole(self, env, backend):
        shard = make("forager", 2, backend, first_row=3, **SHORT)
        shard.reset(seed=0)
        assert_same(fields(shard), rows(fields(env), slice(3, 5)))
        assert fields(shard)["seeds"][0].item() % 2**64 == rng.instance_seed(0, 3)

    def test_neighbouring_seeds_share_nothing(self):
        env, seen = make("forager", 1000, "simd"), set()
        for seed in (0, 1, 2**32, 2**63, -1):
            env.reset(seed=seed)
            seen |= set(fields(env)["seeds"].tolist())
        assert len(seen) == 5000

    def test_forms_of_one_seed(self, env):
        assert_same(env.reset(seed=-1), env.reset(seed=2**64 - 1))
        assert_same(env.reset(seed=np.int32(4)), env.reset(seed=4))

    def test_seed_tensors_are_copied(self, env):
        seeds = torch.arange(10, device=env.device)[::2]
        env.reset(seed=seeds)
        seeds += 1
        assert fields(env)["seeds"].tolist() == [0, 2, 4, 6, 8]

    def test_bad_resets_change_nothing(self, env):
        before = env.state_dict()
        for arguments, error, message in [
            (dict(seed=1.0), TypeError, "seed must be an integer"),
            (dict(seed=True), TypeError, "seed must be an integer"),
            (dict(seed=2**64), ValueError, "seed must be at most"),
            (dict(seed=torch.zeros(5)), TypeError, "must hold integers"),
            (dict(seed=torch.arange(4)), ValueError, r"shape \[5\]"),
            (dict(mask=torch.ones(5, dtype=torch.uint8)), TypeError, "bool tensor"),
            (dict(seed=1, mask=torch.ones(5, 1, dtype=torch.bool)), ValueError, r"shape \[5\]"),
            (dict(state={"hunger": torch.zeros(5)}), ValueError, "no state field 'hunger'"),
        ]:
            with pytest.raises(error, match=message):
                env.reset(**arguments)
        assert_same(env.state_dict(), before)


class TestActions:
    def test_any_integer_dtype_and_strides(self, env):
        start, actions = env.state_dict(), torch.tensor([0, 1, 2, 3, 1], device=env.device)
        expected = env.step(actions)
        dtypes = (torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint64)
        offset = torch.cat([actions[:1], actions])[1:]
        for variant in (*map(actions.to, dtypes), actions.repeat_interleave(2)[::2], offset):
            env.load_state_dict(start)
            assert_same(env.step(variant), expected, variant.dtype)
        assert actions.tolist() == [0, 1, 2, 3, 1]
        results = []
        for variant in (actions[1:2].expand(5), torch.ones_like(actions)):
            env.load_state_dict(start)
            results.append(env.step(variant))
        assert_same(*results)

    def test_wrong_kinds_change_nothing(self, env):
        before = env.state_dict()
        for actions, error, message in [
            (zeros(env, torch.float32), TypeError, "integer dtype"),
            (zeros(env, torch.bool), TypeError, "integer dtype"),
            (zeros(env)[0], ValueError, r"shape \[5\], got \[\]"),
            (zeros(env)[:1], ValueError, r"shape \[5\]"),
            (zeros(env)[:, None], ValueError, r"shape \[5\]"),
            (zeros(env).to("meta"), ValueError, "device meta"),
            ([0] * 5, TypeError, "must be a torch tensor"),
        ]:
            with pytest.raises(error, match=message):
                env.step(actions)
        assert_same(env.state_dict(), before)

    @pytest.mark.parametrize("n", [5, 70])
    def test_bad_values_change_nothing_on_the_cpu(self, backend, device, n):
        if device != "cpu":
            pytest.skip("a GPU reports them later")
        env = make("forager", n, backend, **SHORT)
        env.reset(seed=0)
        before = env.state_dict()
        cases = [(torch.int64, v) for v in (4, -1, 256, 2**32, 2**63 - 1, -(2**63))]
        for dtype, value in [*cases, (torch.int32, -(2**31)), (torch.uint8, 255), (torch.int8, -128)]:
            for row in (0, n - 1):
                actions = zeros(env, dtype)
                actions[row] = value
                with pytest.raises(ValueError, match=f"row {row}: {value} is out of range for Discrete"):
                    env.step(actions)
        assert_same(env.state_dict(), before)
        env.step(zeros(env))


class TestOutputs:
    def test_nothing_held_is_overwritten(self, env):
        ways = (
            lambda x: x,
            lambda x: x[1:],
            torch.Tensor.detach,
            lambda x: x.view(torch.int32),
            lambda x: x.cpu().numpy(),
        )
        held = [way(env.step(zeros(env)).obs) for way in ways]
        copies = [copy.deepcopy(x) for x in held]
        for _ in range(8):
            env.step(zeros(env) + 1)
        assert_same(held, copies)

    def test_dropped_outputs_are_reused(self):
        env = make("forager", 5, "simd")
        env.reset(seed=0)
        assert len({env.step(zeros(env)).obs.data_ptr() for _ in range(9)}) == 1

    def test_editing_an_output_changes_no_state(self, env):
        step = env.step(zeros(env))
        before, final_obs = env.state_dict(), step.info["final_obs"].clone()
        for tensor in (*step[:4], env.observe()):
            tensor.fill_(1)
        assert_same(env.state_dict(), before)
        assert_same(step.info["final_obs"], final_obs)

    def test_out_writes_those_rows_and_no_others(self, env):
        start, actions = env.state_dict(), random_actions(env, 3)
        expected = play(env, actions)
        store = [torch.full((5, *x.shape), 7, device=env.device).to(x.dtype) for x in leaves(expected[0]).values()]
        env.load_state_dict(start)
        names = ("obs", "reward", "terminated", "truncated", "final_obs")
        forms = (
            tuple,
            lambda ts: dict(zip(names, ts, strict=True)),
            lambda ts: env.buffers(**dict(zip(names, ts, strict=True))),
        )
        for t, form in enumerate(forms, 1):
            step = env.step(actions[t - 1].to(env.device), out=form([x[t] for x in store]))
            assert step.obs.data_ptr() == store[0][t].data_ptr()
            assert_same([x[t] for x in store], list(leaves(expected[t - 1]).values()))
        assert all((x[[0, 4]] == torch.tensor(7).to(x.dtype)).all() for x in store)
        assert env.step(zeros(env), out=step).reward is step.reward

    def test_a_step_into_buffers_allocates_nothing(self):
        env = make("forager", 64, "simd")
        env.reset(seed=0)
        actions, out = zeros(env), env.buffers()
        env.step(actions, out=out)  # The first step is audited.
        with torch.profiler.profile(profile_memory=True) as profile:
            assert env.step(actions, out=out) is out.step
        assert not [event for event in profile.events() if event.name.startswith(("aten::", "[memory]"))]

    def test_bad_buffers_change_nothing(self, env):
        before, obs = env.state_dict(), torch.zeros(5, 5, device=env.device)
        for out, error, message in [
            ({"obs": obs.double()}, TypeError, "obs must have dtype"),
            ({"obs": obs[:4]}, ValueError, "obs must have shape"),
            ({"obs": obs.T}, ValueError, "contiguous"),
            ({"obs": obs.to("meta")}, ValueError, "device meta"),
            ({"obs": obs.clone().requires_grad_()}, ValueError, "requires grad"),
            ({"obs": obs, "final_obs": obs}, ValueError, "overlap"),
            ({"rewards": obs}, ValueError, "out has rewards"),
            ((obs,), TypeError, "out must come from"),
            (make("forager", 4, "torch").buffers(), ValueError, "another env"),
        ]:
            with pytest.raises(error, match=message):
                env.step(zeros(env), out=out)
        assert_same(env.state_dict(), before)

    def test_inference_mode_breaks_nothing_later(self, backend):
        with torch.inference_mode():
            env = make("forager", 5, backend, **SHORT)
            env.reset(seed=0)
            obs, state = env.step(zeros(env)).obs, env.state_dict()
            out = {"obs": torch.empty_like(obs)}
            env.step(zeros(env), out=out)
        weight = torch.ones(5, device=env.device, requires_grad=True)
        (obs * weight).sum().backward()
        assert_same(weight.grad, obs.sum(0))
        env.reset(seed=1), env.load_state_dict(state), env.step(zeros(env))


class TestState:
    def test_has_the_specs_fields(self, env):
        assert {name: (x.dtype, x.shape[1:]) for name, x in fields(env).items()} == {
            **dict.fromkeys(("seeds", "episodes", "t"), (torch.int64, ())),
            "pos": (torch.int64, (2,)),
            "berries": (torch.int64, (6, 2)),
            "kinds": (torch.int64, (6,)),
            "alive": (torch.bool, (6,)),
            "energy": (torch.float32, ()),
        }

    @pytest.mark.parametrize("other", BACKENDS)
    def test_resumes_on_any_backend(self, env, other):
        actions = random_actions(env, 9)
        play(env, actions[:2])
        torch.save(env.state_dict(), file := io.BytesIO())
        resumed = make("forager", 5, other, **SHORT)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert_same(resumed.observe(), env.observe())
        assert_same(play(resumed, actions[2:]), play(env, actions[2:]))
        assert_same(resumed.state_dict(), env.state_dict())

    def test_resumes_in_a_new_process(self, tmp_path):
        env = make("forager", 5, "torch", **SHORT)
        env.reset(seed=0), env.step(zeros(env))
        torch.save(env.state_dict(), tmp_path / "before.pt")
        script = (
            "import simulacrum, torch; env = simulacrum.make('forager', 5, step_limit=3)\n"
            "env.load_state_dict(torch.load('before.pt', weights_only=True))\n"
            "for _ in range(10): env.step(torch.zeros(5, dtype=torch.int64))\n"
            "torch.save(env.state_dict(), 'after.pt')"
        )
        run_python("-c", script, cwd=tmp_path)
        play(env, [zeros(env)] * 10)
        assert_same(torch.load(tmp_path / "after.pt", weights_only=True), env.state_dict())

    def test_snapshots_and_copies_are_independent(self, env):
        saved = env.state_dict()
        kept = copy.deepcopy(saved)
        for twin in (copy.deepcopy(env), copy.copy(env), pickle.loads(pickle.dumps(env))):
            assert_same(twin.state_dict(), kept)
            twin.step(zeros(env))
        assert_same(env.state_dict(), kept)
        env.load_state_dict(saved), env.step(zeros(env))
        assert_same(saved, kept)

    def test_wrong_states_change_nothing(self, env):
        def saved(n=5, rules="forager", **params):
            other = make(rules, n, "torch", **{**SHORT, **params})
            other.reset(seed=1)
            return other.state_dict()

        before, good = env.state_dict(), saved()
        for state, error, message in [
            (saved(4), ValueError, "num_envs = 5"),
            (
                saved(gust_chance=0.5),
                ValueError,
                "gust_chance = 0.5, but this env has parameter gust_chance = its default",
            ),
            (saved(max_steps=9), ValueError, "max_steps = 9"),
            (saved(rules=type("Other", (Forager,), {})), ValueError, "env = Other"),
            ({**good, "_version": torch.tensor(2)}, ValueError, "format version 2"),
            ({**good, "_config": good["_config"][:9]}, ValueError, "missing or damaged"),
            ({k: v for k, v in good.items() if k != "energy"}, ValueError, "lacks energy"),
            ({**good, "energy": good["energy"].double()}, TypeError, "'energy' must have dtype"),
            ({**good, "mood": good["t"]}, ValueError, "no state field 'mood'"),
            ({}, ValueError, "not a whole state_dict"),
            ("state.pt", TypeError, "must be a dict"),
        ]:
            with pytest.raises(error, match=message):
                env.load_state_dict(state)
        assert_same(env.state_dict(), before)
        env.load_state_dict(saved(grid=8, gains=[0.1, 0.15, 0.3]))

    def test_an_edited_value_is_never_cut_down(self, env):
        eager, state = make("forager", 5, "torch", **SHORT), env.state_dict()
        state["t"][0], state["pos"][1, 0], state["berries"][2, 3, 1] = 2**40, -300, 1000
        state["energy"][3] = float("nan")
        for each in (env, eager):
            each.load_state_dict(state)
        assert_same(env.state_dict(), state)
        actions = random_actions(eager, 4)
        steps = play(env, actions)
        assert_same(steps, play(eager, actions))
        assert steps[0].obs.isnan().any(1).tolist() == [False, False, False, True, False]

    def test_an_index_out_of_range_is_an_error(self, env):
        good = env.state_dict()
        env.load_state_dict({**good, "kinds": good["kinds"] + 10**6})
        with pytest.raises(IndexError):
            env.step(zeros(env)), env.check()
        with pytest.raises(RuntimeError, match="failed part-way"):
            env.step(zeros(env))
        env.load_state_dict(good), env.step(zeros(env)), env.check()


class TestMake:
    def test_auto_takes_the_fastest(self):
        assert simulacrum.make("forager", num_envs=2).backend == "simd"

    def test_spaces(self, env):
        assert env.single_action_space == spaces.Discrete(4)
        assert env.action_space == spaces.MultiDiscrete([4] * 5)
        assert env.observation_space.contains(env.step(zeros(env)).obs.cpu().numpy())
        assert env.single_observation_space.shape == (5,)

    def test_must_be_started(self, backend):
        env = make("forager", 5, backend, **SHORT)
        for call in (
            lambda: env.step(zeros(env)),
            env.state_dict,
            lambda: env.reset(mask=zeros(env, torch.bool)),
        ):
            with pytest.raises(RuntimeError, match=r"call reset\(\)"):
                call()

    def test_settings_cannot_change_behind_the_kernel(self):
        gains = [0.1, 0.2]
        env = simulacrum.make("forager", 2, gains=gains)
        gains[0] = 5.0
        assert env.params["gains"] == [0.1, 0.2]
        for name in ("gust_chance", "max_steps", "backend"):
            with pytest.raises(AttributeError):
                setattr(env, name, 1)

    @pytest.mark.parametrize(
        ("arguments", "options", "error", "message"),
        [
            (("forager", 0), {}, ValueError, "num_envs must be at least 1"),
            (("forager", 2.0), {}, TypeError, "num_envs must be an integer"),
            (("forager", 10**13), {}, MemoryError, "needs at least"),
            (("forrager",), {}, ValueError, "unknown env 'forrager': use one of forager"),
            ((dict,), {}, TypeError, "BatchedEnv subclass"),
            (("nowhere.py:Game",), {}, FileNotFoundError, "nowhere.py"),
            (("forager",), dict(backend="fast"), ValueError, "backend must be"),
            (("forager",), dict(device="cuda:99"), ValueError, "CUDA devices"),
            (("forager",), dict(device="gpu"), ValueError, "device must be"),
            (("forager",), dict(max_steps=0), ValueError, "max_steps must be at least 1"),
            (("forager",), dict(action_space=4), TypeError, "action_space must be"),
            (("tests/ported_forager.py:PortedForager",), {}, ValueError, "declares no action_space"),
        ],
    )
    def test_bad_arguments(self, arguments, options, error, message):
        with pytest.raises(error, match=message):
            simulacrum.make(*arguments, **options)


class TestDebug:
    class NeverFinishes(Forager):
        @invariant("short_of_the_limit")
        def _short(self):
            return self.t < self.step_limit

    def test_sees_a_finished_rows_last_state(self, backend, tmp_path):
        env = make(self.NeverFinishes, 2, backend, debug=True, failures_dir=tmp_path, step_limit=2)
        env.reset(seed=0), env.step(zeros(env))
        with pytest.raises(simulacrum.InvariantViolation, match=r"'short_of_the_limit' is false in row 0.*t = 2"):
            env.step(zeros(env))
        assert '"t": 2' in next(tmp_path.iterdir()).read_text()

    def test_catches_a_kernel_that_goes_wrong(self):
        env = make("forager", 2, "simd", debug=True)
        env.reset(seed=0)
        env._backend.kernel.write({"energy": torch.zeros(2)})
        with pytest.raises(simulacrum.KernelMismatch, match="in row 0"):
            env.step(zeros(env))
