"""What runs a step. Start at `base`, the interface that `Env` calls.

`torch` runs the rules as written, and defines the right answer. `simd` and `triton` run a kernel, and share `fused`,
`memory`, the check in `first_use`, and stored `tunings`. `audited` adds to them an `audit` of the live run, and `debug`
compares any of them with the rules at every call. `initial_state` and `hidden_state` serve the torch backend.
`outside/` puts other makers' engines behind the same interface.
"""
