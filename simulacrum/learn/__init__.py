"""PPO and DQN, with their data kept on the env's device. Importing this package does not import torch.

Start with `ppo.py`, which has the algorithm and its loss in plain torch. `config.py` has the settings, and
`defaults.py` each built-in game's own values.

| To see | Read |
|---|---|
| a run from its start to its score | `loop.py`, with `checkpoints.py`, `origin.py`, `runs.py` and `evaluation.py` |
| what a trained player is | `policy.py`, with `distributions.py` and, for a recurrent one, `memory.py` |
| how `network=` becomes modules | `network_choice.py`, with `networks.py`, `heads.py` and `inputs.py` |
| what makes it fast | `actor_critic.py`, `acting.py` and `native.py` bind kernels, and `graphs.py` captures them |

The kernels are in `kernels/library/`, which a checkout has at its root. Tests hold each to its definition in torch.
"""
