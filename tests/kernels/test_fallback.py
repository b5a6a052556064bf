"""Where kernels cannot be built or loaded, everything runs in torch, with the same results and one warning."""

import json

import pytest

from ..helpers import WITH_GPU, run_python

# It prints a digest of what each kind of kernel gives, the backend, and the warnings.
EVERYTHING = """
import hashlib, json, sys, warnings
import pytest, torch
import simulacrum
from simulacrum import legal
from simulacrum.players import fusing
from simulacrum.support.tensors import leaves
from simulacrum.learn import ppo

device, fused, results = sys.argv[1], sys.argv[2], []
fusing.FUSE_AFTER = 0
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    env = simulacrum.make("leduc", 5, device=device)
    obs, info = env.reset(seed=0)
    seeds = torch.arange(5, device=device)
    step = env.step(env.scripted_actions("value", seeds=seeds))
    results += [step, legal.pack_and_sample(info["legal_mask"], seeds)]

    buffer, zeros = simulacrum.ReplayBuffer(8, device, prioritized=True), torch.zeros(5, device=device)
    buffer.add(obs, seeds, zeros, step.obs, step.terminated, step.truncated)
    buffer.update_priorities(seeds % 2, seeds + 1.0)
    results.append(vars(buffer.sample(4)))

    config = ppo.PPOConfig(steps=24, num_envs=4, horizon=2, epochs=1, minibatches=1, episodes=4, hidden=4)
    trained = ppo.train("mountain_car", config.replace(train_limit=3), device=device, max_steps=2)
    if env.backend == "torch":
        pytest.raises((ValueError, RuntimeError), simulacrum.make, "leduc", device=device, backend=fused)
digest = hashlib.sha256(b"".join(x.cpu().numpy().tobytes() for x in leaves(results).values())).hexdigest()
# A CUDA build of torch warns of the emulated GPU's driver, from its C++.
ours = [str(x.message) for x in warned if "Triggered internally" not in str(x.message)]
print(json.dumps({"digest": digest, "backend": trained.backend, "warnings": ours}))
"""
REFUSE = """
def refuse(*arguments, **options):
    raise RuntimeError("refused for a test")
"""


def run_everything(breakage, device, tmp_path):
    program = "-c", REFUSE + breakage + "\n" + EVERYTHING, device, "simd" if device == "cpu" else "triton"
    caches = {"XDG_CACHE_HOME": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)} if breakage else {}
    return json.loads(run_python(*(WITH_GPU if device == "cuda" else ()), *program, **caches).stdout)


@pytest.fixture(scope="module")
def with_kernels():
    result = run_everything("", "cpu", None)
    assert result["backend"] == "simd" and not result["warnings"]
    return result


def assert_fell_back(result, with_kernels, cause):
    assert (result["backend"], result["digest"]) == ("torch", with_kernels["digest"])
    assert len(result["warnings"]) == 1 and cause in result["warnings"][0], result["warnings"]


@pytest.mark.parametrize(
    ("breakage", "cause"),
    [
        ("import llvmlite.binding as llvm; llvm.create_lljit_compiler = refuse", "cannot load kernels on this"),
        ("import llvmlite.binding as llvm; llvm.JITLibraryBuilder.link = refuse", "refused for a test"),
        ("import sys; sys.modules['llvmlite'] = sys.modules['triton'] = None", "llvmlite does not start"),
    ],
    ids=["no JITLink, as on Windows", "no executable memory", "no llvmlite"],
)
def test_on_the_cpu(breakage, cause, with_kernels, tmp_path):
    assert_fell_back(run_everything(breakage, "cpu", tmp_path), with_kernels, cause)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("breakage", "cause"),
    [
        ("import os, shutil; os.environ.pop('CC', None); shutil.which = lambda name: None", "C compiler"),
        ("import triton; triton.JITFunction.warmup = refuse", "refused for a test"),
        ("import sys; sys.modules['simulacrum.kernels.gpu.compiling'] = None", "cannot be imported"),
    ],
    ids=["no C compiler", "compiling fails", "no Triton"],
)
def test_on_a_gpu(breakage, cause, with_kernels, tmp_path):
    assert_fell_back(run_everything(breakage, "cuda", tmp_path), with_kernels, cause)


def test_the_cpu_needs_no_triton(with_kernels, tmp_path):
    assert run_everything("import sys; sys.modules['triton'] = None", "cpu", tmp_path) == with_kernels


@pytest.mark.gpu
def test_triton_needs_no_writable_cache(tmp_path):
    (tmp_path / "home").write_text("a file, so nothing can be made under it")
    script = "import torch, simulacrum; print(simulacrum.legal.first(torch.eye(2, device='cuda') > 0).tolist())"
    cache = str(tmp_path / "home" / "triton")
    done = run_python("-W", "error::UserWarning", *WITH_GPU, "-c", script, TRITON_CACHE_DIR=cache)
    assert done.stdout.strip() == "[0, 1]"
