"""PPO and DQN, with their data kept on the env's device. Importing this package does not import torch.

Start with `ppo.py`; `examples/ppo.py` is the same algorithm as one plain loop. `config.py` has the settings, and
`defaults.py` each built-in game's own values. `loop.py` takes any `Learner` from its start to its score, with
`checkpoints.py`, `runs.py` and `evaluation.py`; `origin.py` says whether a run may resume. A learner lists its work
once, as calls on fixed tensors (`calls.py`), and repeats that list every round. `actor_critic.py` lists PPO's calls for
acting and for the loss.

The maths is in `kernels/library/`, which a checkout has at its root: GAE in `kernels/library/returns.py`, sampling and
the losses in `kernels/library/policy.py`, and normalisation and Adam in `kernels/library/training.py`. Those kernels
compute each loss's gradient directly, with no autograd, so a new loss term needs its derivative.
"""
