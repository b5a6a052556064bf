"""PPO and DQN, with their data kept on the env's device. Importing this package does not import torch.

Start with `ppo.py`; `examples/ppo.py` is the same algorithm as one plain loop. `config.py` has the settings, and
`defaults.py` each built-in game's own values. `loop.py` takes any `Learner` from its start to its score, with
`checkpoints.py`, `runs.py` and `evaluation.py`. A learner lists its work once, as calls on fixed tensors (`calls.py`),
and repeats that list every round. The maths is in `kernels/library/`: GAE in `returns.py`, sampling and the losses in
`policy.py`, and normalisation and Adam in `training.py`.
"""
