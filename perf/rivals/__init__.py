"""The same games in other tools, each written as that tool's own users would tune it.

A forager rival is a class that takes the instance seeds, and whose `step` takes one of the batches that its `actions`
converted and gives all five outputs. `comparisons` checks those against ours before it times anything.
"""
