"""Detection of values that a spreadsheet converted to dates, such as 03-01 saved as 1-Mar."""

import re
import string
from collections.abc import Sequence

# Abbreviations that Excel's `mmm` format writes, by language.
_MONTH_NAMES = " ".join(
    {
        "en": "jan feb mar apr may jun jul aug sep sept oct nov dec",
        "de": "jän mär mrz mai okt dez",
        "fr": "janv févr fév mars avr juin juil août déc",
        "es, pt, it": "ene abr ago dic fev set out gen mag giu lug ott",
        "nl, da, sv, no, id": "mrt mei maj des agu",
        "pl": "sty lut kwi cze lip sie wrz paź lis gru",
        "tr": "oca şub nis haz tem ağu eyl eki kas ara",
        "ru": "янв фев мар апр май июн июл авг сен окт ноя дек",
        "el": "ιαν φεβ μαρ απρ μαϊ ιουν ιουλ αυγ σεπ οκτ νοε δεκ",
    }.values()
).split()
# No spreadsheet writes a month in upper case, so the ids OCT-12 and MAR-01 do not match.
_MONTH_NAME = rf"(?:{'|'.join([*_MONTH_NAMES, *map(str.capitalize, _MONTH_NAMES)])})\.?"
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
_MONTH = r"(?:0?[1-9]|1[0-2])"
_YEAR = r"(?:19|20)\d\d"
_SEPARATOR = r"(?:[-/ ]|\. ?)"
_DATE_FORMATS = (
    rf"{_DAY}{_SEPARATOR}{_MONTH_NAME}(?:{_SEPARATOR}(?:\d\d|{_YEAR}))?",  # 1-Mar, 01. Mrz
    rf"{_MONTH_NAME}{_SEPARATOR}(?:\d\d|{_YEAR})",  # Mar-45, janv.-12
    rf"(?:{_DAY}{_SEPARATOR}{_MONTH}|{_MONTH}{_SEPARATOR}{_DAY}){_SEPARATOR}{_YEAR}",  # 3/1/2027
    rf"{_YEAR}{_SEPARATOR}{_MONTH}{_SEPARATOR}{_DAY}\.?",  # 2027-03-01
    rf"(?:{_DAY}/{_MONTH}|{_MONTH}/{_DAY})/\d\d",  # 03/01/27
    rf"(?=\d\d\.\d\d\.){_DAY}\.{_MONTH}\.\d\d",  # 01.03.27
    r"(?:\d{4}[年년] ?)?\d\d?[月월](?: ?\d\d?[日일])?",  # 3月1日, 03월 01일
)
_DATE = re.compile(rf"(?:{'|'.join(_DATE_FORMATS)})(?:[ T]\d\d?:\d\d(?::\d\d)?(?: [AP]M)?)?")
_SERIAL_DATES = range(40_179, 54_789)  # 2010 to 2049, in days since 1899-12-30
_CHARACTER_CLASSES = str.maketrans(
    string.digits + string.ascii_lowercase + string.ascii_uppercase, "0" * 10 + "a" * 26 + "A" * 26
)


class DateCell(str):
    """The ISO text of a workbook cell that stores a date or a time."""

    __slots__ = ()


def find_dates(cells: Sequence[str]) -> set[str]:
    """Return the values of one column that are dates.

    Text counts unless the column has a non-date with the same sequence of character classes. A
    spreadsheet did not write `oct-12` in a column with `fun-12`, or `01-02-2001` with `01-02-3001`.
    """
    values = set(cells)
    dates = {value for value in values if _DATE.fullmatch(value)}
    non_date_shapes = {value.translate(_CHARACTER_CLASSES) for value in values - dates}
    dates = {value for value in dates if value.translate(_CHARACTER_CLASSES) not in non_date_shapes}
    return dates | {cell for cell in cells if isinstance(cell, DateCell)}


def find_serial_dates(labels: Sequence[str]) -> set[str]:
    """Return day counts among one-digit grades: a date cell whose format was cleared."""
    numbers = {label: int(label) for label in set(labels) if re.fullmatch(r"[0-9]{1,9}", label)}
    if sum(number < 10 for number in numbers.values()) < 2:
        return set()
    return {label for label, number in numbers.items() if number in _SERIAL_DATES}
