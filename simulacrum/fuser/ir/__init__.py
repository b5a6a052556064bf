"""The intermediate representation: what one instance computes, as a graph of scalar values.

Start at `nodes`. `builder` makes and simplifies nodes, `semantics` says what each operation means, and `intervals`
bounds each integer. `interpreter` runs a graph in NumPy, for `validate` only.
"""
