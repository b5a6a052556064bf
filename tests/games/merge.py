"""2048: slide the tiles of a 4x4 board left, up, right or down.

Equal neighbours merge once a move, and their sum is scored. A move that changes the board adds a 2, or sometimes a 4,
on a free cell; any other costs a small penalty. The game ends when no move is left or the target tile appears. The
board holds exponents, with 0 for a free cell. The observation has the one-hot board, the legal moves and a summary.
"""

import torch
import torch.nn.functional as F
from gymnasium.spaces import Discrete

from simulacrum import BatchedEnv, invariant, rng


def pack_left(board):
    """Close the gaps in each line, keeping the tiles' order."""
    order = torch.sort((board == 0).to(torch.uint8), dim=-1, stable=True).indices
    return board.gather(-1, order)


def slide_left(board):
    """The boards [..., size, size] after a move to the left, and the points for it."""
    board = pack_left(board)
    points = torch.zeros_like(board[..., 0], dtype=torch.int32)
    for column in range(board.shape[-1] - 1):
        here, beside = board[..., column], board[..., column + 1]
        merges = (here == beside) & (here != 0)
        here += merges
        beside[merges] = 0
        points += merges * (1 << here.int())
    filled = board > 0
    places = (filled.cumsum(-1) - 1).clamp_min(0)
    return torch.zeros_like(board).scatter_add_(-1, places, board), points.sum(-1)


class Merge(BatchedEnv):
    action_space = Discrete(4)
    max_steps = 150

    def __init__(self, n, *, size=4, target=11, four_chance=0.1, **base):
        super().__init__(n, **base)
        self.size, self.target = size, target
        self.tile_weights = torch.tensor([1 - four_chance, four_chance], device=self.device)
        self.milestones = torch.tensor([100, 250, 500, 1000, 5000], device=self.device)
        self.board = torch.zeros(n, size, size, dtype=torch.uint8, device=self.device)
        self.score = torch.zeros(n, dtype=torch.int32, device=self.device)
        self.recent = torch.full((n, 3), -1, dtype=torch.int8, device=self.device)

    def _reset_instances(self, mask):
        tiles = torch.zeros(self.n, self.size**2, dtype=torch.uint8, device=self.device)
        for k in range(2):
            tiles[:, k] = 1 + rng.draw_categorical_torch(self.keys, 0, 0, self.tile_weights, index=k)
        shuffled = torch.take_along_dim(tiles, rng.draw_permutation_torch(self.keys, 0, 1, self.size**2), dim=1)
        self.board = torch.where(mask.view(-1, 1, 1), shuffled.reshape_as(self.board), self.board)
        self.score *= ~mask
        self.recent[mask] = -1

    def _all_moves(self):
        """Each move's board [N, 4, size, size], its points, and whether it is legal."""
        turned = torch.stack([torch.rot90(self.board, k, dims=(1, 2)) for k in range(4)], dim=1)
        slid, points = slide_left(turned)
        boards = torch.stack([board.rot90(-k, (1, 2)) for k, board in enumerate(slid.unbind(1))], dim=1)
        return boards, points, slid.ne(turned).flatten(2).any(-1)

    def _spawn(self, mask):
        cells = self.board.view(self.n, -1)
        weights = (cells == 0).double()
        weights[~mask] = 1.0
        cell = rng.draw_categorical_torch(self.keys, self.t, 2, weights)
        tile = 1 + rng.draw_categorical_torch(self.keys, self.t, 3, self.tile_weights)
        cells.scatter_add_(1, cell[:, None], (tile * mask).to(cells.dtype)[:, None])

    def _stuck(self):
        across = (self.board[:, :, 1:] == self.board[:, :, :-1]).any(dim=2).any(dim=1)
        down = (self.board.diff(dim=1) == 0).flatten(1).any(dim=1)
        return self.board.bool().flatten(1).all(dim=1) & ~(across | down)

    def _step_impl(self, actions):
        rows = torch.arange(self.n, device=self.device)
        boards, points, legal = self._all_moves()
        moved, gained = legal[rows, actions], points.gather(1, actions.unsqueeze(1)).squeeze(1)
        self.board.copy_(boards[rows, actions])
        self._spawn(moved)
        self.score += gained
        self.recent = self.recent.roll(1, dims=1)
        self.recent[:, 0] = actions

        best = self.board.amax(dim=(1, 2))
        reward = torch.where(moved, torch.log2(1.0 + gained), -0.1)
        extras = {"best_tile": 2 ** best.long(), "rank": torch.bucketize(self.score.long(), self.milestones)}
        return reward, self._stuck() | (best >= self.target), None, extras

    def observe(self):
        planes = F.one_hot(self.board.long(), self.target + 1).permute(0, 3, 1, 2)
        largest = self.board.flatten(1).sort(dim=1, descending=True).values[:, :4] / self.target
        counts = planes.float().mean(dim=(2, 3))
        recent = F.one_hot(self.recent.long() + 1, 5)[..., 1:].flatten(1)
        summary = torch.cat([largest, counts, recent, self.score.float().log1p()[:, None]], dim=1)
        return {"board": planes.to(torch.uint8), "legal": self._all_moves()[2], "summary": summary}

    def state_tensors(self):
        return {"board": self.board, "score": self.score, "recent": self.recent}

    @invariant("has_tiles")
    def _has_tiles(self):
        return torch.count_nonzero(self.board, dim=(1, 2)) >= 2

    @invariant("score_in_fours")
    def _score_in_fours(self):
        return (self.score >= 0) & (self.score & 3 == 0)
