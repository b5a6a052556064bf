"""Scripted players, and what else an env can say about its actions.

Start at `action_guide`, through which `Env` reaches them. Players run on `stateless_rules`, a copy of the rules whose
state cannot be read, and `fusing` turns a much-used one into a kernel.
"""
