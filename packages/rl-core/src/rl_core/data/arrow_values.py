"""Measuring Arrow arrays of any type, and converting them to Python values."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

VALUE_BYTES = 16
"""Added to the size of every value, so that a limit on bytes also limits long lists."""

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
    pa.MapType,
)
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_VIEWS = (pa.string_view(), pa.binary_view())


def sizes(array: Any) -> NDArray[np.int64]:
    """The decoded size of each value in bytes. A dictionary entry counts each time it is used."""
    kind = array.type
    found: NDArray[np.int64] = np.zeros(len(array), np.int64)
    if isinstance(kind, pa.BaseExtensionType):
        found = sizes(array.storage)
    elif isinstance(kind, pa.DictionaryType):
        entries = np.append(sizes(array.dictionary), 0)
        found = entries[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    elif isinstance(kind, pa.StructType):
        found = sum(map(sizes, array.flatten()), found)
    elif isinstance(kind, _LISTS):
        lengths, items = _list_parts(array)
        totals, ends = np.append(0, sizes(items).cumsum()), lengths.cumsum()
        found = totals[ends] - totals[ends - lengths]
    elif kind in _TEXTS or kind in _VIEWS or pa.types.is_fixed_size_binary(kind):
        measurable = array.cast(pa.large_binary()) if kind in _VIEWS else array
        found += VALUE_BYTES + pc.binary_length(measurable).fill_null(0).to_numpy()
    else:
        found += VALUE_BYTES
    return found


def dictionary_entries(array: Any) -> int:
    """The number of entries in all of the array's dictionaries, including nested ones."""
    if isinstance(array.type, pa.BaseExtensionType):
        return dictionary_entries(array.storage)
    if isinstance(array.type, pa.StructType):
        return sum(map(dictionary_entries, array.flatten()))
    if isinstance(array.type, _LISTS):
        return dictionary_entries(array.values)
    return len(array.dictionary) if isinstance(array.type, pa.DictionaryType) else 0


def python_values(array: Any) -> list[Any]:
    """Like `to_pylist`, but float16 and float32 keep their short decimals, and nanoseconds need no pandas."""
    kind = array.type
    values: list[Any]
    if isinstance(kind, pa.BaseExtensionType) and kind.storage_type.num_fields:
        return python_values(array.storage)
    if isinstance(kind, pa.DictionaryType):
        return python_values(array.dictionary_decode())
    if isinstance(kind, pa.StructType):
        names, fields = [field.name for field in kind], map(python_values, array.flatten())
        values = [
            dict(zip(names, row, strict=True)) for _, *row in zip(range(len(array)), *fields, strict=True)
        ]
    elif isinstance(kind, _LISTS):
        lengths, items = _list_parts(array)
        flat, ends = python_values(items), lengths.cumsum().tolist()
        values = [flat[end - length : end] for end, length in zip(ends, lengths.tolist(), strict=True)]
        if isinstance(kind, pa.MapType):
            values = [dict(tuple(pair.values()) for pair in pairs) for pairs in values]
    elif pa.types.is_float16(kind) or pa.types.is_float32(kind):  # or 0.2 would widen to 0.20000000298
        values = [float(str(number)) for number in array.to_numpy(zero_copy_only=False)]
    elif getattr(kind, "unit", None) == "ns":
        return _nanosecond_values(array)
    else:
        return list(array.to_pylist())
    return [
        value if valid else None for value, valid in zip(values, array.is_valid().to_pylist(), strict=True)
    ]


def _list_parts(array: Any) -> tuple[NDArray[np.int64], Any]:
    """Each list's length, and all of their items."""
    if isinstance(kind := array.type, pa.MapType):  # few Arrow functions accept a map
        array = array.view(pa.list_(kind.field(0)))
    return array.value_lengths().fill_null(0).to_numpy().astype(np.int64), array.flatten()


def _nanosecond_values(array: Any) -> list[Any]:
    """Python's types stop at microseconds, so times become ISO strings and durations are truncated."""
    if pa.types.is_duration(array.type):
        durations: list[Any] = array.cast(pa.duration("us"), safe=False).to_pylist()
        return durations
    texts = array.cast(pa.string())
    for old, new in (
        (" ", "T"),
        ("Z$", "+00:00"),
        (r"([+-]\d\d)(\d\d)$", r"\1:\2"),
        (r"\.0{9}|(\.\d{6})000", r"\1"),
    ):
        texts = pc.replace_substring_regex(texts, old, new)
    times: list[Any] = texts.to_pylist()
    return times
