"""`simulacrum kernel`."""

from typing import Annotated

import typer

from simulacrum.cli.common import AsJson, EnvName, Settings, make_options, print_json


def kernel(
    env: EnvName,
    backend: Annotated[
        str, typer.Option(help="The kernel to print: triton for Triton source, or simd for LLVM IR.")
    ] = "triton",
    num_envs: Annotated[int, typer.Option(min=1, help="The batch size to generate the kernel for.")] = 2**20,
    assembly: Annotated[
        bool, typer.Option("--assembly", help="With --backend simd, print this CPU's assembly instead of LLVM IR.")
    ] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Print the kernel generated from a game's rules, with its state size and memory traffic; needs no GPU."""
    options = make_options(settings, env)
    if backend not in ("triton", "simd") or (assembly and backend != "simd"):
        raise ValueError("--backend must be triton or simd, and --assembly needs simd")
    from simulacrum.backends.fused import Fusion
    from simulacrum.backends.simd import SimdKernel
    from simulacrum.kernels import cpu
    from simulacrum.kernels.gpu import generate
    from simulacrum.runtime.factory import describe

    game = describe(env, num_envs, **options)
    if backend == "triton":
        plan = Fusion(game).plan(generate.TARGET, {})
        source = generate.generate(plan, generate.default_tuning(plan, num_envs)).source
        comment = "#"
    else:
        built = SimdKernel(Fusion(game), {})
        plan = built.plan
        comment = "#" if assembly else ";"
        source = cpu.compile_object(built.source, built.machine, assembly=True) if assembly else built.source
    figures = {
        "state_bytes": plan.layout.bytes_per_row,
        "bytes_per_step": game.bytes_per_step(plan.layout.traffic),
        "operations": plan.operations,
    }
    print(source)
    print(f"{comment} One instance has {figures['state_bytes']:,} bytes of state.")
    print(f"{comment} A step moves {figures['bytes_per_step']:,} bytes of actions, state and outputs, resets aside,")
    print(f"{comment} in {figures['operations']:,} operations.")
    if as_json:
        print_json({"env": env, "backend": backend, **figures, "source": source})
