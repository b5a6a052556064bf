"""All that is or emits kernel code. It imports as `simulacrum.kernels`.

Start at `scope`, which walks a game's plan for both emitters: `cpu/` for LLVM vector code and `gpu/` for Triton.
`lanes/` is a small language for other kernels, and `library/` holds those written in it. `forager` is a hand-written
Triton kernel, the yardstick for generated ones. `availability` says whether kernels can run here at all.
"""
