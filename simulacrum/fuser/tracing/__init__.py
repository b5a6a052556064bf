"""Runs torch rules on tiny batches, and turns what they did into IR.

Start at `trace`. The `tracer` records each ATen operator on the `tape`, using the operator tables in `aten`, `folds`
and `indexing`; add a row there to fuse a new operator. `lower` turns the tape into IR. `masks` and `python_state`
refuse rules that a kernel would not reproduce, and `origins` names the user's line.
"""
