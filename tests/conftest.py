import contextlib
import gc
import os
from pathlib import Path

import pytest
import torch

from simulacrum.backends import fused
from simulacrum.kernels import lanes

from . import emulated_gpu
from .helpers import BACKENDS, DEVICE_OF, REAL_GPU

if os.environ.get("PYTEST_XDIST_WORKER"):  # The workers already fill the cores.
    torch.set_num_threads(1)


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports its objects as leaked if they are still frozen at exit.


def pytest_runtest_setup(item):
    on_a_card = REAL_GPU and item.get_closest_marker("gpu")
    if item.get_closest_marker("large") and not (on_a_card or os.environ.get("SIMULACRUM_LARGE_TESTS")):
        pytest.skip("a large test: set SIMULACRUM_LARGE_TESTS=1")


@pytest.fixture(autouse=True)
def gpu_if_marked(request):
    """A test marked `gpu` runs on a real card if there is one, and on the emulated GPU otherwise."""
    on_card, emulated = (request.node.get_closest_marker(name) for name in ("real_gpu", "emulated_gpu"))
    if on_card and not REAL_GPU:
        pytest.skip("it needs a real GPU")
    if emulated and REAL_GPU:
        pytest.skip("the emulated GPU cannot share a process with a real one")
    if not (on_card or emulated or request.node.get_closest_marker("gpu")):
        yield
    elif REAL_GPU:
        yield
        end_worker_if_its_gpu_is_broken()
    elif obstacle := emulated_gpu.why_unavailable():
        pytest.skip(obstacle)
    else:
        with emulated_gpu.emulating():
            yield


def end_worker_if_its_gpu_is_broken():
    """After a fault such as an illegal address, every CUDA call fails. pytest-xdist replaces a worker that ends."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if os.environ.get("PYTEST_XDIST_WORKER"):
            os._exit(1)
        raise


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Every kernel is built and checked anew, and the user's cache is left alone."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base  # The workers share one.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(base / "cache"))
        yield


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Otherwise each full collection walks every library that any test has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def device(backend):
    return DEVICE_OF[backend]


@pytest.fixture
def vectors():
    """The folder of answers recorded from the original engines, which the repository does not ship."""
    folder = os.environ.get("SIMULACRUM_VECTORS")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SIMULACRUM_VECTORS does not name a folder of recorded vectors")
    return Path(folder)


@pytest.fixture
def lanes_on(backend):
    """Lane kernels run on that backend's target. Gives the device for their tensors."""
    with lanes.running_in_torch() if backend == "torch" else contextlib.nullcontext():
        yield DEVICE_OF[backend]


@pytest.fixture
def no_first_use_check(monkeypatch):
    """For tests that compare a Triton kernel with its rules themselves, to save time."""
    check = fused.check_against_rules
    monkeypatch.setattr(
        fused, "check_against_rules", lambda kernel, *rest: kernel.name == "triton" or check(kernel, *rest)
    )


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
