"""A process-wide cache of compiled functions, so that a sweep compiles equivalent code once."""

from collections.abc import Callable, Hashable
from typing import Any

MAX_ENTRIES = 64

_entries: dict[Hashable, Any] = {}


def get_or_compile[Entry](key: Hashable, compile_entry: Callable[[], Entry]) -> Entry:
    """Returns the entry for `key`. Beyond `MAX_ENTRIES`, the least recently used are evicted."""
    entry: Entry = _entries.pop(key, None) or compile_entry()
    _entries[key] = entry
    for evicted_key in list(_entries)[:-MAX_ENTRIES]:
        _entries.pop(evicted_key, None)
    return entry
