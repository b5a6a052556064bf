import torch

from tests.learn.games import Clock


class Prizes(Clock):
    def __init__(self, n, *, prize=0.0, **base):
        super().__init__(n, **base)
        self.prize = torch.tensor(float(prize))

    def reward(self, actions):
        return self.prize + 0 * actions

    def tunable_tensors(self):
        return {"prize": self.prize}
