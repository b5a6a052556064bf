"""A picture of one instance, as a few shapes. The same shapes become an image or text for a terminal."""

import itertools
import textwrap
from typing import Any

import numpy as np

BACKGROUND, INK, FAINT = "#14181f", "#e8e6e3", "#39414f"
RED, ORANGE, YELLOW, GREEN, BLUE = "#e5533d", "#f59e2c", "#f4d03f", "#4caf6e", "#4a90e2"
Point = tuple[float, float]
_SMOOTHING = 3
_SHADES = " .:-o+#@"


class Canvas:
    """Coordinates lie in the `window`, with y upwards. Colours are any that Pillow names, such as "#4a90e2"."""

    def __init__(self) -> None:
        self.captions: list[str] = []
        self._window = (0.0, 0.0, 1.0, 1.0)
        self._shapes: list[tuple[str, list[Point], float, str]] = []
        self._labels: list[tuple[Point, str, str]] = []
        self._pixels: np.ndarray | None = None

    def window(self, left: float, bottom: float, right: float, top: float) -> None:
        self._window = (left, bottom, right, top)

    def box(self, corner: Point, opposite: Point, colour: str) -> None:
        (left, bottom), (right, top) = corner, opposite
        self.polygon([(left, bottom), (right, bottom), (right, top), (left, top)], colour)

    def polygon(self, corners: list[Point], colour: str) -> None:
        self._shapes.append(("polygon", corners, 0, colour))

    def disc(self, centre: Point, radius: float, colour: str) -> None:
        self._shapes.append(("disc", [centre], radius, colour))

    def line(self, points: list[Point], width: float, colour: str) -> None:
        self._shapes.append(("line", points, width, colour))

    def label(self, centre: Point, text: str, colour: str = INK) -> None:
        self._labels.append((centre, text, colour))

    def caption(self, text: str) -> None:
        """A line under the picture."""
        self.captions.append(text)

    def photo(self, pixels: np.ndarray) -> None:
        """uint8 [height, width] or [height, width, 3], as the whole background."""
        self._pixels = pixels
        self.window(0, 0, pixels.shape[1], pixels.shape[0])

    @property
    def empty(self) -> bool:
        return not (self._shapes or self._labels) and self._pixels is None

    def image(self, size: int = 400, captions: bool = True) -> Any:
        """A Pillow image, whose picture is `size` pixels on its longer side."""
        from PIL import Image, ImageDraw, ImageFont

        picture, line = self._picture(size), max(12, size // 20)
        lines = [
            part for text in self.captions * captions for row in text.splitlines() for part in textwrap.wrap(row, 56)
        ]
        height = 0 if self.empty else picture.height
        image = Image.new("RGB", (size, max(1, height + line * len(lines) + line // 2 * bool(lines))), BACKGROUND)
        margin = (size - picture.width) // 2
        image.paste(picture, (margin, 0))
        draw, font = ImageDraw.Draw(image), ImageFont.load_default(line * 0.7)
        for centre, text, colour in self._labels:
            x, y = self._place(centre, *picture.size)
            draw.text((x + margin, y), text, colour, font, anchor="mm")
        for at, text in enumerate(lines):
            draw.text((line // 2, height + line * (at + 0.75)), text, INK, font, anchor="lm")
        return image

    @staticmethod
    def padded(image: Any, size: tuple[int, int]) -> Any:
        from PIL import Image

        whole = Image.new("RGB", size, BACKGROUND)
        whole.paste(image.convert("RGB"))
        return whole

    def text(self, size: int = 44, coloured: bool = True) -> Any:
        """Rich text, with two pixels in each character. Without colour, denser characters stand for lighter ones."""
        from rich.color import Color
        from rich.style import Style
        from rich.text import Text

        text, picture = Text(), self._picture(size)
        pixels, greys = np.asarray(picture).tolist(), np.asarray(picture.convert("L"), int)
        letters: dict[tuple[int, int], tuple[str, Any]] = {}
        for centre, label, colour in self._labels:
            x, y = self._place(centre, *picture.size)
            letters |= {(int(y) // 2, round(x - len(label) / 2) + at): (c, colour) for at, c in enumerate(label)}
        for row, column in itertools.product(range(0 if self.empty else picture.height // 2), range(picture.width)):
            upper, lower = (Color.from_rgb(*pixels[2 * row + half][column]) for half in range(2))
            shade = _SHADES[greys[2 * row : 2 * row + 2, column].max() * len(_SHADES) // 256]
            letter, ink = letters.get((row, column), ("\N{UPPER HALF BLOCK}" if coloured else shade, upper))
            text.append(letter, Style(color=ink, bgcolor=lower) if coloured else None)
            text.append("\n" * (column == picture.width - 1))
        return text.append("\n".join(self.captions))

    def _place(self, point: Point, width: int, height: int) -> Point:
        left, bottom, right, top = self._window
        x, y = np.nan_to_num([(point[0] - left) / (right - left), (top - point[1]) / (top - bottom)]).clip(-9, 9)
        return x * width, y * height

    def _picture(self, size: int) -> Any:
        from PIL import Image, ImageDraw

        left, bottom, right, top = self._window
        scale = size / max(right - left, top - bottom)
        shape = max(2, round((right - left) * scale)), max(2, round((top - bottom) * scale))
        large, scale = (shape[0] * _SMOOTHING, shape[1] * _SMOOTHING), scale * _SMOOTHING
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
        return image.reduce(_SMOOTHING)
