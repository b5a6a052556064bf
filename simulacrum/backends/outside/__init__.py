"""Other projects' CPU engines behind the env API. `registry.ENGINES` names them, and nothing here is fused.

Start with `base.py`, which has what all of them share. `vector.py` runs any Gymnasium vector env, with
`observations.py` to flatten its observations, and `atari.py` builds on it. `weiss.py` runs the card game Weiss Schwarz,
and `weiss_guide.py` describes that game's actions.
"""
