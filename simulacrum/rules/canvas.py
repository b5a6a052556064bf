"""A picture of one instance, as a few shapes. The same shapes become an image or text for a terminal."""

import textwrap
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:  # Pillow and rich are imported when a picture is first drawn, to keep start-up quick.
    from PIL.Image import Image as PillowImage
    from rich.text import Text

BACKGROUND, INK, FAINT = "#14181f", "#e8e6e3", "#39414f"
RED, ORANGE, YELLOW, GREEN, BLUE = "#e5533d", "#f59e2c", "#f4d03f", "#4caf6e", "#4a90e2"
Point = tuple[float, float]
_SUPERSAMPLING = 3
_SHADES = " .:-o+#@"
_CAPTION_COLUMNS = 56


class _Shape(NamedTuple):
    kind: Literal["polygon", "disc", "line"]
    points: list[Point]
    extent: float  # A disc's radius, or a line's width.
    colour: str


def _point(given: Point, what: str) -> Point:
    """Checked when it is given. Drawing comes later, where an error could not name the call at fault."""
    try:
        x, y = given
        return float(x), float(y)
    except (TypeError, ValueError):
        raise TypeError(f"in paint, {what} must be a point (x, y), got {given!r}") from None


def _number(given: float, what: str) -> float:
    try:
        return float(given)
    except (TypeError, ValueError):
        raise TypeError(f"in paint, {what} must be a number, got {given!r}") from None


class Canvas:
    """What the rules' `paint` hook draws on, and what `Env.picture` returns.

    Points are (x, y) in the `window`, with y upwards; radii and widths are in the same units. Later shapes cover
    earlier ones, and labels cover all shapes. Colours are any that Pillow names, such as "#4a90e2".

    >>> from simulacrum.rules.canvas import BLUE, RED, Canvas
    >>> canvas = Canvas()
    >>> canvas.window(0, 0, 4, 2)
    >>> canvas.box((0, 0), (4, 0.5), BLUE)
    >>> canvas.disc((1, 1), 0.5, RED)
    >>> canvas.image(size=200).size
    (200, 100)
    """

    def __init__(self) -> None:
        self.captions: list[str] = []
        self._window = (0.0, 0.0, 1.0, 1.0)
        self._shapes: list[_Shape] = []
        self._labels: list[tuple[Point, str, str]] = []
        self._pixels: np.ndarray | None = None

    def window(self, left: float, bottom: float, right: float, top: float) -> None:
        """Set the part of the plane that the picture shows. At first it is the unit square."""
        left, bottom, right, top = (_number(edge, "each edge of the window") for edge in (left, bottom, right, top))
        if left == right or bottom == top:
            raise ValueError(f"in paint, window(left, bottom, right, top) has no area: {(left, bottom, right, top)}")
        self._window = (left, bottom, right, top)

    def box(self, corner: Point, opposite: Point, colour: str) -> None:
        """A filled rectangle, given two opposite corners."""
        left, bottom = _point(corner, "a box's corner")
        right, top = _point(opposite, "a box's opposite corner")
        self.polygon([(left, bottom), (right, bottom), (right, top), (left, top)], colour)

    def polygon(self, corners: list[Point], colour: str) -> None:
        """A filled polygon."""
        corners = [_point(corner, "each corner of a polygon") for corner in corners]
        self._shapes.append(_Shape("polygon", corners, 0, colour))

    def disc(self, centre: Point, radius: float, colour: str) -> None:
        """A filled circle."""
        centre = _point(centre, "a disc's centre")
        self._shapes.append(_Shape("disc", [centre], _number(radius, "a disc's radius"), colour))

    def line(self, points: list[Point], width: float, colour: str) -> None:
        """Straight segments through the points."""
        points = [_point(point, "each point of a line") for point in points]
        self._shapes.append(_Shape("line", points, _number(width, "a line's width"), colour))

    def label(self, centre: Point, text: str, colour: str = INK) -> None:
        """A short text, centred on a point."""
        self._labels.append((_point(centre, "a label's centre"), str(text), colour))

    def caption(self, text: str) -> None:
        """A line under the picture."""
        self.captions.append(str(text))

    def photo(self, pixels: np.ndarray) -> None:
        """uint8 [height, width] or [height, width, 3], as the whole background."""
        self._pixels = pixels
        self.window(0, 0, pixels.shape[1], pixels.shape[0])

    @property
    def empty(self) -> bool:
        """Whether nothing was drawn, captions aside."""
        return not (self._shapes or self._labels) and self._pixels is None

    def image(self, size: int = 400, captions: bool = True) -> "PillowImage":
        """An RGB Pillow image, whose picture is `size` pixels on its longer side, with any captions below it."""
        from PIL import Image, ImageDraw, ImageFont

        picture = self._picture(size)
        picture_height = 0 if self.empty else picture.height
        lines = self._caption_lines() if captions else []
        line_height = max(12, size // 20)
        captions_height = line_height * len(lines) + line_height // 2 if lines else 0
        image = Image.new("RGB", (size, max(1, picture_height + captions_height)), BACKGROUND)
        margin = (size - picture.width) // 2
        image.paste(picture, (margin, 0))
        draw = ImageDraw.Draw(image)
        font = ImageFont.load_default(line_height * 0.7)
        for centre, text, colour in self._labels:
            x, y = self._place(centre, *picture.size)
            draw.text((x + margin, y), text, colour, font, anchor="mm")
        for at, text in enumerate(lines):
            draw.text((line_height // 2, picture_height + line_height * (at + 0.75)), text, INK, font, anchor="lm")
        return image

    @staticmethod
    def padded(image: "PillowImage", size: tuple[int, int]) -> "PillowImage":
        """`image` in the top left of a background of this (width, height), so that frames can share one size."""
        from PIL import Image

        whole = Image.new("RGB", size, BACKGROUND)
        whole.paste(image.convert("RGB"))
        return whole

    def text(self, size: int = 44, coloured: bool = True) -> "Text":
        """Rich text, with two pixels in each character. Without colour, denser characters stand for lighter ones."""
        from rich.color import Color
        from rich.style import Style
        from rich.text import Text

        picture = self._picture(size)
        pixels = np.asarray(picture).tolist()
        greys = np.asarray(picture.convert("L"), int)
        letters: dict[tuple[int, int], tuple[str, str | Color]] = {}  # With their colours, by row and column.
        for centre, label, colour in self._labels:
            x, y = self._place(centre, *picture.size)
            for at, letter in enumerate(label):
                letters[int(y) // 2, round(x - len(label) / 2) + at] = (letter, colour)

        text = Text()
        rows = 0 if self.empty else picture.height // 2
        for row in range(rows):
            for column in range(picture.width):
                upper = Color.from_rgb(*pixels[2 * row][column])
                lower = Color.from_rgb(*pixels[2 * row + 1][column])
                shade = _SHADES[greys[2 * row : 2 * row + 2, column].max() * len(_SHADES) // 256]
                block = "\N{UPPER HALF BLOCK}" if coloured else shade
                letter, ink = letters.get((row, column), (block, upper))
                text.append(letter, Style(color=ink, bgcolor=lower) if coloured else None)
            text.append("\n")
        return text.append("\n".join(self.captions))

    def _caption_lines(self) -> list[str]:
        lines = []
        for caption in self.captions:
            for line in caption.splitlines():
                lines += textwrap.wrap(line, _CAPTION_COLUMNS)
        return lines

    def _place(self, point: Point, width: int, height: int) -> Point:
        """The pixel at a point. One that is NaN or far outside is brought near, where Pillow can draw it."""
        left, bottom, right, top = self._window
        x, y = np.nan_to_num([(point[0] - left) / (right - left), (top - point[1]) / (top - bottom)]).clip(-9, 9)
        return x * width, y * height

    def _picture(self, size: int) -> "PillowImage":
        from PIL import Image, ImageDraw

        left, bottom, right, top = self._window
        scale = size / max(right - left, top - bottom)
        width = max(2, round((right - left) * scale))
        height = max(2, round((top - bottom) * scale))
        large = (width * _SUPERSAMPLING, height * _SUPERSAMPLING)
        scale *= _SUPERSAMPLING
        image = Image.new("RGB", large, BACKGROUND)
        if self._pixels is not None:
            image.paste(Image.fromarray(self._pixels).resize(large, Image.Resampling.NEAREST))
        draw = ImageDraw.Draw(image)
        for kind, points, extent, colour in self._shapes:
            places = [self._place(point, *large) for point in points]
            if kind == "polygon":
                draw.polygon(places, colour)
            elif kind == "disc":
                draw.circle(places[0], extent * scale, colour)
            else:
                draw.line(places, colour, max(1, round(extent * scale)), joint="curve")
        return image.reduce(_SUPERSAMPLING)
