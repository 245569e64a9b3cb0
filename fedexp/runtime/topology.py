"""The aggregation tree over the clients, and the bytes sent at each of its levels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

type Hierarchy = range | list["Hierarchy"]


def build_hierarchy(client_count: int, fanout: int | None) -> Hierarchy:
    """Builds a tree over consecutive clients, in which each node has at most `fanout` children."""
    if fanout is not None and fanout < 2:
        raise ValueError(f"fanout must be at least 2, not {fanout}.")
    if fanout is None or client_count < fanout:
        return range(client_count)
    level: list[Hierarchy] = [
        range(i, min(i + fanout, client_count)) for i in range(0, client_count, fanout)
    ]
    while len(level) > fanout:
        level = [level[i : i + fanout] for i in range(0, len(level), fanout)]
    return level


def get_client_groups(node: Hierarchy) -> list[range]:
    return (
        [node]
        if isinstance(node, range)
        else [g for child in node for g in get_client_groups(child)]
    )


def get_height(node: Hierarchy) -> int:
    return 0 if isinstance(node, range) else 1 + get_height(node[0])


def split_in_half(states: range) -> tuple[range, range]:
    """Splits `states` at the root of the merge tree, so separate merges are bitwise identical."""
    return states[: len(states) // 2], states[len(states) // 2 :]


def merge_pairwise[State](
    merge: Callable[[State, State], State], states: Iterator[State], count: int
) -> State:
    """Merges the next `count` states in order, as a binary tree, with O(log count) in memory."""
    if count == 1:
        return next(states)
    return merge(
        *(merge_pairwise(merge, states, len(half)) for half in split_in_half(range(count)))
    )


@dataclass
class Traffic:
    """Bytes by tree level. Level 0 is the clients' links, and the last level ends at the server."""

    up: list[int] = field(default_factory=lambda: [0])
    down: list[int] = field(default_factory=lambda: [0])

    def add_bytes(self, level: int, *, up: int = 0, down: int = 0) -> None:
        missing = [0] * (level + 1 - len(self.up))
        self.up += missing
        self.down += missing
        self.up[level] += up
        self.down[level] += down
