"""Which gradients travel together."""

from collections.abc import Sequence

from roundel._horovod.util import split_list


def cut_into_buckets(
    sizes: Sequence[int], limit: int, groups: int | Sequence[Sequence[int]] | None = None
) -> list[list[int]]:
    """Cut the places of tensors with these sizes into buckets of about `limit` bytes, last first.

    That is roughly the order in which backward produces gradients. It depends on nothing that
    happens at run time, so every rank and every rerun has the same buckets. Each of `groups` is a
    bucket of any size.
    """
    places = range(len(sizes))
    given = split_list(places, groups) if isinstance(groups, int) else groups or ()
    buckets = [list(group) for group in given if group]
    taken = {place for bucket in buckets for place in bucket}
    filled = limit
    for place in reversed(places):
        if place in taken:
            continue
        if filled >= limit:
            buckets.append([])
            filled = 0
        buckets[-1].append(place)
        filled += sizes[place]
    return buckets
