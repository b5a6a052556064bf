"""Prepares traced IR for an emitter.

Start at `plan`, which runs the others: `ranges` infers each state field's interval, `rewrites` swaps slow operations
for exact quicker ones, and `layout` packs the state into words.
"""
