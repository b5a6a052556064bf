"""What runs a step. Start at `base`, the interface that `Env` calls.

`torch` runs the rules as written, and defines the right answer. `simd` and `triton` run a kernel, and share `fused`,
`memory`, the check in `first_use`, and stored `tunings`. `debug` compares any of them with the rules at every call.
`outside/` puts other makers' engines behind the same interface.
"""
