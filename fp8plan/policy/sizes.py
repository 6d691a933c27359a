"""Parses a memory size as people write it."""

import re

from pydantic import ByteSize, TypeAdapter, ValidationError

_SIZE_PATTERN = re.compile(r"(?P<number>[-+]?[\d.,_]+)\s*(?P<unit>[^\d\s.,_]*)")
_DECIMAL_COMMA_PATTERN = re.compile(r"\d+,\d{1,2}")
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_NUMBER_PATTERN = re.compile(r"\d{1,3}(,\d{3})+(\.\d+)?")
_UNIT_PATTERN = re.compile(r"(?P<prefix>[kmgt]i?)?(b|bytes?)?")
_MIN_BYTES = 2**20
_MAX_BYTES = 2**50
_ADVICE = "Write a size with its unit, such as 40GiB or 24GB."


def parse_memory_size(value: object) -> int:
    """Return the bytes in `value`, such as "40GiB", "24 gb", "7,5G" or 42949672960. `G` and `GB` are 10**9 bytes.

    Raises `ValueError` with a message that continues the name of the setting: `cannot be "40": it has no unit`.
    """

    def create_error(cause: str, advice: str = _ADVICE) -> ValueError:
        return ValueError(f'cannot be "{value}": {cause}\n  {advice}')

    match = _SIZE_PATTERN.fullmatch(str(value).strip().lower())
    if match is None:
        raise create_error("it is not a number followed by a unit")
    unit = _UNIT_PATTERN.fullmatch(match["unit"])
    if unit is None:
        raise create_error(f'"{match["unit"]}" is not a unit of bytes')

    number = match["number"].replace("_", "")
    if number.startswith("-"):
        raise create_error("it is negative")
    if _AMBIGUOUS_NUMBER_PATTERN.fullmatch(number):
        advice = "Omit a thousands separator, and write at most two decimals."
        raise create_error(f'"{number[-4]}" may be a decimal point or a thousands separator', advice)
    if _DECIMAL_COMMA_PATTERN.fullmatch(number):
        number = number.replace(",", ".")
    elif _GROUPED_NUMBER_PATTERN.fullmatch(number):
        number = number.replace(",", "")
    try:
        amount = TypeAdapter(float).validate_python(number)
    except ValidationError:
        raise create_error(f'"{number}" is not a number') from None

    byte_count = amount * TypeAdapter(ByteSize).validate_python(f"1{unit['prefix'] or ''}b")
    if byte_count < _MIN_BYTES:
        raise create_error("it is less than 1 MiB" if match["unit"] else "it has no unit")
    if byte_count > _MAX_BYTES:
        raise create_error("it is more than 1 PiB")
    return int(byte_count)
