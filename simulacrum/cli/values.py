"""Reads values as people type them. Each means what it says or is refused, and none is ever run."""

import ast
import contextlib
import inspect
import json
import re
from decimal import Decimal

_NUMBER = re.compile(r"([+-]?(?:\d{1,3}(?:,\d{3})+|\d[\d_]*|(?=\.\d))(?:\.\d*)?(?:[eE][+-]?\d{1,3})?)([kKMBG]?)")
_MULTIPLIERS = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9}
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None, "inf": float("inf"), "nan": float("nan")}
_YES_OR_NO = {"yes": True, "on": True, "no": False, "off": False}
UNKNOWN = inspect.Parameter.empty


def whole_number(text: str | int) -> int:
    """Takes 1000000, 1e6, 1_000_000, 1,000,000 and 1M alike."""
    number = _number(str(text).strip())
    if number is None or number != int(number):
        raise ValueError(f"{text!r} is not a whole number, such as 5000, 5e3 or 5k")
    return int(number)


def option_value(name: str, text: str, default: object = UNKNOWN) -> object:
    """The value of `--set NAME=TEXT`: a Python literal, JSON, or else plain text.

    The parameter's `default`, where that is known, settles what a word such as `off`, `none` or `10k` means.
    """
    word = text.lower()
    may_be_text = word in (*_YES_OR_NO, "inf", "nan") or text == "none"
    if may_be_text and (isinstance(default, str) or (word == "none" and default is UNKNOWN)):
        return text
    if isinstance(default, bool) and word in _YES_OR_NO:
        return _YES_OR_NO[word]
    if word in _YES_OR_NO:
        raise ValueError(f"--set {name}={text} is unclear: write true or false, or for the text, {name}='\"{text}\"'")

    number = _number(text)
    if number is not None and type(default) is int and number == int(number):
        return int(number)
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        value = _literal(text)
        if number is None or not isinstance(value, tuple) or isinstance(default, list | tuple):
            return value
        if not isinstance(default, float) and not re.search(r",0\d\d", text):  # 100,200 is a pair, but 1,000 is not.
            return value
    if number is not None and not isinstance(default, str):
        return int(number) if number == int(number) else float(number)
    if text.startswith(("{", "[", "(")):
        raise ValueError(f"--set {name}={text} is neither JSON nor a Python literal. Put quotes around keys and text")
    if isinstance(default, bool) or (isinstance(default, int | float) and text[:1].isdigit()):
        raise ValueError(
            f"--set {name} takes {'true or false' if isinstance(default, bool) else 'a number'}, got {text!r}"
        )
    return text


def _number(text: str) -> Decimal | None:
    match = _NUMBER.fullmatch(text)
    return Decimal(re.sub("[,_]", "", match[1])) * _MULTIPLIERS[match[2]] if match else None


class _Constants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        word = node.id.lower()
        return ast.Constant(_CONSTANTS[word]) if word in _CONSTANTS else node


def _literal(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(_Constants().visit(ast.parse(text, mode="eval")))
