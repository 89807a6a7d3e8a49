"""Reads and writes the values of PYEMBED_TUNING: a built-in record, and changes to its fields."""

import os
from collections.abc import Mapping

from .._kernels import runtime

Tuning = Mapping[str, int]

RECORDS = runtime.tuning_records()
_SWITCHES = {"0": False, "false": False, "1": True, "true": True}
_MAX_DIGITS = 18  # fits the widest field


def _parse_change(change: str, record: Tuning) -> tuple[str, int]:
    field, equals, value = (part.strip() for part in change.partition("="))
    if not equals:
        raise ValueError(f"{change!r} is not of the form field=value")
    if field not in record:
        raise ValueError(f"{field!r} is not a field; they are: {', '.join(record)}")
    if isinstance(record[field], bool):
        if value not in _SWITCHES:
            raise ValueError(f"{field} must be 0 or 1, not {value!r}")
        return field, _SWITCHES[value]
    if not (value.isascii() and value.isdigit()):
        raise ValueError(f"{field} must be a whole number of 0 or more, not {value!r}")
    if len(value) > (_MAX_DIGITS if field.endswith("bytes") else 9):
        raise ValueError(f"{field} is too large")
    return field, int(value)


def parse(text: str) -> Tuning:
    """As in "zen4,memory_distance=48". With no name, the changes are to this processor's record."""
    parts = [part.strip() for part in text.lower().split(",") if part.strip()]
    name = parts.pop(0) if parts and "=" not in parts[0] else runtime.MICROARCHITECTURE
    if name not in RECORDS:
        raise ValueError(f"{name!r} is not a built-in record; they are: {', '.join(RECORDS)}")
    changes: dict[str, int] = {}
    for field, value in (_parse_change(part, RECORDS[name]) for part in parts):
        if changes.setdefault(field, value) != value:
            raise ValueError(f"{field} is given two values")
    return RECORDS[name] | changes


def describe(tuning: Tuning) -> str:
    """The text that `parse` reads, by way of the nearest record."""

    def changes(name: str) -> list[str]:
        return [f"{key}={value:d}" for key, value in tuning.items() if value != RECORDS[name][key]]

    nearest = min([runtime.MICROARCHITECTURE, *RECORDS], key=lambda name: len(changes(name)))
    return ",".join([nearest, *changes(nearest)])


def _apply_environment() -> None:
    text = os.environ.get("PYEMBED_TUNING", "")
    try:
        runtime.set_tuning(parse(text))
    except ValueError as error:
        raise ImportError(f"PYEMBED_TUNING={text!r}: {error}") from None


_apply_environment()
