"""The small language of ``--over`` and ``--op``: ``NAME[:VALUES][:KEY=VALUE]``.

Only the spelling is checked here. The library judges the values, as it does for Python callers.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from xarray.groupers import TimeResampler

from dask_sidr.errors import SidrValueError
from dask_sidr.rules.definitions import RULES

T = TypeVar("T")
Value = bool | int | float | str | list["Value"]

# Stands for --then among the values of an option. No argument of a command can hold it.
THEN = "\0"
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
# A rule's options that are False by default may be given by name alone.
_FLAGS = {name for rule in RULES for name, default in vars(rule).items() if default is False}


@dataclass
class Call:
    """A parsed ``NAME[:VALUES][:KEY=VALUE]``. ``typed`` is what the user wrote, for errors."""

    name: str
    args: list[object]
    options: dict[str, object]
    typed: str

    def to(self, function: Callable[..., T], *leading: object) -> T:
        """Return ``function`` called with ``leading`` and then this parsed option's arguments.

        If they do not fit its signature, the error quotes the option as the user typed it.
        """
        signature = inspect.signature(function)
        try:
            signature.bind(*leading, *self.args, **self.options)
        except TypeError as error:
            takes = ", ".join(list(signature.parameters)[len(leading) :]) or "no arguments"
            raise SidrValueError(f"{self.typed}: {error}; {self.name} takes {takes}.") from None
        return function(*leading, *self.args, **self.options)


def parse_call(text: str, typed: str) -> Call:
    """Parse an operator or grouping, ``NAME[:VALUES][:KEY=VALUE]``, into a name and arguments.

    ``typed`` is the whole command-line option, for error messages.
    """
    name, *parts = (part.strip() for part in text.split(":"))
    if not name or "" in parts:
        raise SidrValueError(f"{typed} has an empty part; write NAME[:VALUES][:KEY=VALUE].")
    parts = [f"{part}=true" if part.lower() in _FLAGS else part for part in parts]
    args: list[object] = [parse_value(part) for part in parts if "=" not in part]
    options = assignments([part for part in parts if "=" in part], typed, "KEY=VALUE")
    return Call(name, args, {key.lower(): parse_value(v) for key, v in options.items()}, typed)


def assignments(texts: Iterable[str], option: str, form: str) -> dict[str, str]:
    """Parse the ``NAME=TEXT`` values of a repeated option into a dict, refusing a repeated name.

    ``option`` and ``form`` are the option's name and its expected form, for error messages.
    """
    found: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise SidrValueError(f"{option} takes {form}, not {text!r}.")
        if name in found:
            raise SidrValueError(f"{option} names {name!r} twice; give it once.")
        found[name] = value
    return found


def parse_rules(texts: Iterable[str]) -> dict[str, object]:
    """Parse values of ``--over``, such as ``time=MS``, into how ``query`` groups each dimension."""
    rules = assignments(texts, "--over", "DIM=RULE, as in time=MS or lat=4")
    return {dim: _rule(parse_call(text, f"--over {dim}={text}")) for dim, text in rules.items()}


def _rule(call: Call) -> object:
    """Convert a parsed value of ``--over`` to what ``query`` takes for grouping one dimension.

    That may be tiles, rolling windows or a cycle. An unknown word is taken for a time frequency.
    """
    name = "all" if call.name == "..." else call.name.lower()
    if "=" in name:
        raise SidrValueError(f"{call.typed} holds two rules; give each its own --over.")
    for rule in RULES:
        if spelt := rule._spelt(name):
            return call.to(spelt[0], *map(parse_value, spelt[1:]))
    if call.args:
        words = sorted((rule._words for rule in RULES), key=len)
        raise SidrValueError(
            f"{call.typed}: {call.name!r} is no rule that takes a value; those are "
            f"{', '.join(chain(*words))}."
        )
    # Case matters in a frequency: "MS" is months and "ms" milliseconds.
    return call.to(TimeResampler, call.name) if call.options else call.name


def parse_value(text: str) -> Value:
    """Convert text to a number, a boolean or, if it has commas, a list. Other text stays as is."""
    if "," in text:
        return [parse_value(item.strip()) for item in text.strip("[]()").split(",")]
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return _TRUTH.get(text.lower(), text)


def parse_lengths(texts: Iterable[str], option: str) -> dict[Hashable, object]:
    """Parse values such as ``time=-1,lat=20`` into a length for each dimension.

    ``option`` is the command-line option's name, for errors.
    """
    parts = (part for text in texts for part in text.split(","))
    found = assignments(parts, option, "DIM=LENGTH")
    return {dim: parse_value(text) for dim, text in found.items()}


def as_list(value: object) -> list[object]:
    """Return a parsed value as it is if it is a list, and else as a list of one."""
    return value if isinstance(value, list) else [value]
