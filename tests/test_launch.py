"""The host's side of a real launch, against real binaries for sm_90 and a stand-in for the driver's launcher."""

from .support import needs_triton, run_python

SCRIPT = """
from unittest import mock
import torch, triton
from simulacrum import Env
from simulacrum.backends.fused import FusedBackend
from simulacrum.backends.triton import hand_written_kernel
from simulacrum.factory import describe
from simulacrum.kernels import offline
from simulacrum.outputs import Allocator

launches = []

def launcher_of(binary, grid):
    def launch(*arguments):
        launches.append((binary, grid, dict(zip(binary.src.fn.arg_names, arguments, strict=True))))
    return launch

cuda = dict(current_device=lambda: None, is_current_stream_capturing=lambda: capturing, device=mock.MagicMock())
capturing, n = False, 33
with offline.absent_gpu(90), mock.patch.multiple(torch.cuda, **cuda):
    triton.compiler.CompiledKernel.__getitem__ = launcher_of
    game = describe("forager")
    backend = FusedBackend(hand_written_kernel(game, n), n, torch.device("cpu"), lambda limits: 1 / 0)
    env, actions = Env(backend, 0, None), torch.zeros(n + 1, dtype=torch.int64)
    env._outputs = Allocator(game.outputs, n, env.device)
    assert not launches, "building must launch nothing"
    env.reset(seed=0)
    steps = [env.step(actions[:n]), env.step(actions[:n]), env.step(actions[1:]), env.step(actions[:n].int())]
    assert len(launches) == 5, "one launch for the reset, and one for each step"

    _, (usual, grid, given), (again, *_), (shifted, *_), (narrow, *_) = launches
    assert grid == (2, 1, 1) and given["n"] == n and given["ACTIONS"] == actions.data_ptr()
    assert [given[k] for k in ("OBS", "REWARD", "TERMINATED", "TRUNCATED")] == [x.data_ptr() for x in steps[0][:4]]
    assert given["WORDS"] == backend.launcher.memory.tensors["hot32"].data_ptr()
    assert all(x.is_contiguous() for x in steps[0][:4])
    assert again is usual and narrow.src.signature["ACTIONS"] == "*i32"
    assert usual.src.attrs[0,] and not shifted.src.attrs.get((0,)), "only aligned actions may be loaded as if so"

    capturing = True
    env.step(actions[:n])
    state = env.state_dict()
    try:
        env.load_state_dict({**state, "t": state["t"] + 500})
    except ValueError as error:
        print(error)
"""


@needs_triton
def test_launches_with_no_writable_cache(tmp_path):
    (tmp_path / "home").write_text("a file, so nothing can be made under it")
    printed = run_python("-c", SCRIPT, TRITON_CACHE_DIR=str(tmp_path / "home" / "triton")).stdout
    assert "a CUDA graph holds that kernel" in printed
