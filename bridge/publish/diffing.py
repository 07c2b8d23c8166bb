"""Which mirror rows change, given the keys that some entities should now have."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from bridge.publish.building import Wanted
from bridge.publish.mirror import Row


@dataclass
class Diff:
    added: list[Row] = field(default_factory=list)
    changed: list[Row] = field(default_factory=list)
    #: For each entity that wants a key which another has: the key, and that other.
    conflicts: dict[str, tuple[str, str]] = field(default_factory=dict)


def diff(owners: Collection[str], wanted: Sequence[Wanted], current: Mapping[str, Row]) -> Diff:
    """A live key is never taken from its owner. One that its owner drops is free at once."""
    result = Diff()
    winners: dict[str, Wanted] = {}
    newcomers = []
    for want in wanted:
        row = current.get(want.key)
        if row and row.data is not None and row.owner == want.owner:
            winners[want.key] = want
        else:
            newcomers.append(want)
    for want in newcomers:
        holder: Wanted | Row | None = winners.get(want.key)
        row = current.get(want.key)
        if holder is None and row and row.data is not None and row.owner not in owners:
            holder = row
        if holder:
            result.conflicts[want.owner] = (want.key, holder.owner)
        else:
            winners[want.key] = want
    for key, (_, owner, data, structured) in winners.items():
        row = current.get(key)
        if row is None:
            result.added.append(Row(key, owner, 1, data, structured))
        elif (row.owner, row.data, row.structured_data) != (owner, data, structured):
            result.changed.append(Row(key, owner, row.version + 1, data, structured))
    for key, row in current.items():
        if key not in winners and row.data is not None and row.owner in owners:
            result.changed.append(Row(key, row.owner, row.version + 1, None))
    return result
