"""Decides which columns hold the vectors, and which the keys."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from .base import TABLE_NAME, VECTOR_NAMES, ChoiceNeeded, Request, listed
from .frames import Frame
from .keys import is_named_like_key, likeliest_keys

_VECTOR_NAME = re.compile(r"(?i:embed|vector|(?<![a-z])(emb|vec))|Emb|Vec")
_NUMBERED = re.compile(r"(.*\D|)([0-9]{1,9})(\D*)", re.DOTALL)


def _plain(kind: Any) -> Any:
    kind = getattr(kind, "storage_type", kind)
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def is_text(kind: Any) -> bool:
    return "string" in str(kind).split("_")


def _is_fractional(kind: Any) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def is_number(kind: Any) -> bool:
    return _is_fractional(kind) or bool(pa.types.is_integer(kind))


def _may_be_keys(kind: Any) -> bool:
    kind = _plain(kind)
    is_whole = pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and not kind.scale)
    return is_whole or bool(re.fullmatch(r"\w*(string|binary)\w*(\[16])?", str(kind)))


def _families(names: Sequence[str]) -> dict[str, list[str]]:
    """Columns such as d0, d1 and d2, by a shell pattern for them, in the order of their numbers."""
    found = defaultdict(list)
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            found[f"{match[1]}[0-9]*{match[3]}"].append((int(match[2]), name))
    return {each: [name for _, name in sorted(all)] for each, all in found.items() if len(all) > 1}


class Roles:
    """`frame` has the columns of all the parts."""

    def __init__(self, source: Path, frame: Frame, request: Request) -> None:
        self._source, self._frame, self._request = source, frame, request
        self._types = {n: kind for n, kind in frame.types.items() if n not in request.ignored}
        for name in request.columns:
            if name not in self._types:
                raise ValueError(f"--column {name!r} is not among the columns of {source}")
        self.key = self._choose_key()
        taken = {self.key, *request.columns}
        self._free = {name: kind for name, kind in self._types.items() if name not in taken}
        self.vectors = self._named_vectors() if request.names else self._obvious_vectors()
        taken.update(*self.vectors.values())
        self._report([name for name in self._types if name not in taken])

    def _choose_key(self) -> str | None:
        request, frame = self._request, self._frame
        if request.key is not None:
            usable = [name for name in self._types if self._is_usable_key(name)]
            if request.key not in usable:
                raise ValueError(
                    f"--key {request.key!r} must name a column of integers or strings in "
                    f"{self._source}: {listed(usable) or 'it has none'}"
                )
            return request.key
        names = [
            name
            for name, kind in self._types.items()
            if name == "embedding"
            or not (name in request.columns or pa.types.is_nested(_plain(kind)))
        ]
        likely = likeliest_keys(names, frame.indexes) or [n for n in frame.row_labels if n in names]
        if len(likely) > 1:
            raise ValueError(
                f"{self._source} has {listed(likely)}, which may each be the keys; "
                "choose one with --key"
            )
        for name in likely:
            if not self._is_usable_key(name):
                raise ValueError(
                    f"{self._source} has {name!r}, which looks like the keys but holds "
                    f"{self._types[name]}, not integers or strings; give --ignore {name!r}"
                )
            request.tell(f"Taking the keys from {name}; --key chooses others.")
        return next(iter(likely), None)

    def _is_usable_key(self, name: str) -> bool:
        return name in self._frame.spelt or _may_be_keys(self._types[name])

    def _holds_vectors(self, name: str) -> bool:
        """Text and lists of integers are mostly something else, so their names must say so."""
        kind = _plain(self._free[name])
        is_meant = name in self._request.names or bool(_VECTOR_NAME.search(name))
        if pa.types.is_struct(kind):  # Spark ML's
            return {"type", "values"} <= {field.name for field in kind}
        if pa.types.is_nested(kind) and hasattr(kind, "value_type"):
            is_spelt = is_number(kind.value_type) or is_text(kind.value_type)
            return _is_fractional(kind.value_type) or (is_meant and is_spelt)
        is_named_so = name in self._request.names or name.lower() in VECTOR_NAMES
        return is_text(kind) and is_named_so and not self._frame.is_delimited

    def _value_columns(self) -> list[str]:
        """Those that may each hold one value of a vector."""
        labels = {*self._frame.indexes, *self._frame.row_labels}
        names = [
            name
            for name, kind in self._free.items()
            if name not in labels and (pa.types.is_floating(kind) or not is_named_like_key(name))
        ]
        numeric = [name for name in names if is_number(self._free[name])]
        if not self._frame.is_delimited or not numeric:
            return numeric
        # Wrong cells must not make a column of values pass for text.
        kept = {*names[names.index(numeric[0]) : names.index(numeric[-1]) + 1]}
        if families := [all for all in _families(names).values() if set(all) & set(numeric)]:
            kept = set(numeric).union(*families)
        return [name for name in names if name in kept]

    def _choice(self, cause: str, choices: Sequence[str]) -> ValueError:
        return ChoiceNeeded(
            f"{cause} in {self._source}; choose among these with --tensor:", choices
        )

    def _named_vectors(self) -> dict[str, list[str]]:
        names, values, chosen = self._request.names, self._value_columns(), {}
        for name in names:
            matches = [name] if name in values else fnmatch.filter(values, name)
            if name in self._free and self._holds_vectors(name):
                chosen[name] = [name]
            elif matches:
                ordered = next(iter(_families(matches).values()), [])
                table = TABLE_NAME if len(names) == 1 else re.sub(r"[\W_]*[*?[].*", "", name)
                if table in chosen or not table:
                    raise ValueError(f"--tensor {name!r} must start with a name of its own")
                chosen[table] = ordered if len(ordered) == len(matches) else matches
            elif name == TABLE_NAME:
                chosen |= self._obvious_vectors()
            else:
                choices = [*filter(self._holds_vectors, self._free), *_families(values)]
                raise self._choice(f"there are no vectors {name!r}", choices)
        return chosen

    def _obvious_vectors(self) -> dict[str, list[str]]:
        found, values = list(filter(self._holds_vectors, self._free)), self._value_columns()
        families = _families(values)
        if not found:
            return {TABLE_NAME: self._wide_vector(values, families)}
        chosen = [name for name in found if _VECTOR_NAME.search(name) or name in self._request.also]
        others = list(families) or (["*"] if self._frame.is_delimited and len(values) > 1 else [])
        if not chosen and (len(found) > 1 or others):
            raise self._choice("no table is obvious", [*found, *others])
        self._request.tell(f"Taking {', '.join(chosen or found)}; --tensor chooses others.")
        return {name: [name] for name in chosen or found}

    def _wide_vector(self, values: list[str], families: dict[str, list[str]]) -> list[str]:
        if not (families or (values and self._frame.is_delimited)):
            advice = "; --tensor '*' takes a value from each column of numbers" if values else ""
            raise ValueError(f"{self._source} has no column that holds lists of floats{advice}")
        if families:
            pattern = max(families, key=lambda each: len(families[each]))
            sure, option = families[pattern], f"--tensor {pattern!r}, --column or --ignore"
        else:
            sure = [name for name in values if not pa.types.is_integer(self._free[name])] or values
            option = "--key, --column or --ignore"
        if doubtful := sorted(set(values) - set(sure), key=values.index):
            raise ValueError(
                f"{self._source} has {listed(doubtful)}, which may or may not belong to the "
                f"vectors in {listed(sure)}; give --tensor '*' if so, and {option} if not"
            )
        self._request.tell(f"Taking {len(sure)} values from the columns {sure[0]} to {sure[-1]}.")
        return sure

    def _report(self, left: list[str]) -> None:
        left = [name for name in left if not pa.types.is_null(self._types[name])]
        usable = [name for name in left if _may_be_keys(self._types[name])]
        if self.key is None and usable:
            self._request.warn(f"no keys are stored; to store some, give --key one of {usable}")
        elif self._request.key is None and self.key in self._frame.row_labels and usable:
            self._request.warn(f"the keys are row labels; for others, give --key one of {usable}")
        elif left:
            self._request.tell(f"Passing over {listed(left)}; --column keeps numbers and bools.")
