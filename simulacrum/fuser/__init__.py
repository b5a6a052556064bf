"""Turns torch rules into a plan for one instance's step, which `kernels/` then emits as code.

`ir/` defines the graph of scalar values that the stages share. `tracing/` runs the rules and builds that graph, and
`passes/` narrows it and lays out its memory. Start at `tracing/trace.py`, then `passes/plan.py`.
"""
