import numpy as np
import pytest
import torch

from simulacrum.rules.canvas import Canvas


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("label", ("hi", (2, 7)), r"a label's centre must be a point \(x, y\), got 'hi'"),
        ("disc", (1, 2, "red"), "a disc's centre must be a point"),
        ("disc", ((1, 2), "red", 1), "a disc's radius must be a number, got 'red'"),
        ("box", (0, (1, 1), "red"), "a box's corner must be a point"),
        ("polygon", ((0, 1), "red"), "each corner of a polygon must be a point"),
        ("line", ([(0, 0), (1, 1)], "red", 1), "a line's width must be a number"),
        ("window", (0, 1, 0, 1), "has no area"),
    ],
)
def test_a_wrong_argument_is_named(method, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(Canvas(), method)(*arguments)


def test_arrays_tensors_and_numbers_draw_like_tuples_and_text():
    plain, other = Canvas(), Canvas()
    plain.disc((0.5, 0.25), 0.25, "red")
    plain.label((0.5, 0.75), "7")
    other.disc(np.float32([0.5, 0.25]), torch.tensor(0.25), "red")
    other.label(torch.tensor([0.5, 0.75]), 7)
    assert plain.image().tobytes() == other.image().tobytes() != Canvas().image().tobytes()
