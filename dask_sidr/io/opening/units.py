"""Tell whether two ``units`` attributes are spellings of one unit."""

import functools
import re

_SYNONYMS = {
    "K": "k kelvin kelvins degk deg_k degree_k degrees_k degree_kelvin degrees_kelvin °k",
    "degC": "c celsius degc deg_c degree_c degrees_c degreec degree_celsius degrees_celsius °c",
    "degF": "fahrenheit degf deg_f degree_f degrees_f degree_fahrenheit degrees_fahrenheit °f",
    "m": "meter meters metre metres",
    "km": "kilometer kilometers kilometre kilometres",
    "cm": "centimeter centimeters centimetre centimetres",
    "mm": "millimeter millimeters millimetre millimetres",
    "kg": "kilogram kilograms",
    "g": "gram grams",
    "s": "sec second seconds",
    "min": "minute minutes",
    "h": "hr hour hours",
    "d": "day days",
    "Pa": "pascal pascals",
    "hPa": "hectopascal hectopascals mb mbar millibar millibars",
    "W": "watt watts",
    "J": "joule joules",
    "%": "percent",
    "1": "1 dimensionless unitless fraction (0_-_1) (0-1)",
    "degree": "deg degrees",
    "degrees_north": "degree_north degrees_n degree_n degreesn degreen",
    "degrees_east": "degree_east degrees_e degree_e degreese degreee",
}
_SYMBOLS = {word: symbol for symbol, words in _SYNONYMS.items() for word in words.split()}
_FACTOR = re.compile(r"\s*([/.*]?)\s*([A-Za-z_%°]+)(?:\^|\*\*)?([+-]?\d+)?(?!\d|\.\d)")


def same_unit(a: str, b: str) -> bool:
    """Return whether the texts surely name one unit, as "m/s" and "m s**-1" do."""
    return _factors(a) == _factors(b)


@functools.cache
def _factors(text: str) -> tuple[tuple[str, int], ...]:
    """Parse a ``units`` string into sorted pairs of a standard symbol and its power.

    Text that is no plain product of units is one symbol.
    """
    text = text.strip()
    if symbol := _SYMBOLS.get(text.lower().replace(" ", "_")):
        return ((symbol, 1),)
    if "since" in text or _FACTOR.sub("", text):
        return ((text, 1),)
    factors = [
        (_SYMBOLS.get(word.lower(), word), int(power or 1) * (-1 if sign == "/" else 1))
        for sign, word, power in _FACTOR.findall(text)
    ]
    return tuple(sorted(factors))
