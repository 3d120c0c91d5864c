"""Moves the contents of tensors between the ranks and a file, a few megabytes at a time.

A record is one tensor's bytes. Its name comes from its contents, so ranks that have the same tensor
offer the same record, and the file holds it once.
"""

import itertools
import struct
import zipfile
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, NamedTuple, Protocol

from roundel import _core
from roundel._maximum import start_max
from roundel._objects import allgather_object, broadcast_object
from roundel._process_sets import global_process_set, id_of

BUFFER_SIZE = 4 << 20
FOLDER = "archive/data/"  # where torch.load() looks for them

_ALIGNMENT = 64  # of a record within the file, which torch.load(mmap=True) counts on


class Source(Protocol):
    """A record that this rank can read. It is read once, from start to end."""

    size: int

    def read(self, start: int, stop: int) -> memoryview: ...

    def take_part(self) -> None:
        """Called in place of `read()` when another rank's copy is the one that is read."""


class Sink(Protocol):
    """Where a record is wanted. It is written once, from start to end."""

    def write(self, start: int, data: memoryview) -> None: ...


Sources = dict[str, Source]
Sinks = dict[str, list[Sink]]


class Part(NamedTuple):
    """Bytes `start` to `stop` of a record."""

    record: str
    start: int
    stop: int


Stream = Iterator[tuple[Part, memoryview]]


def gather(sources: Sources, name: str) -> Stream:
    """Bring all ranks' records to rank 0. Every rank iterates to the end, and only it gets any."""
    rank, size = _core.placement().rank, _core.placement().size
    sizes = {record: source.size for record, source in sources.items()}
    firsts = broadcast_object(sizes, 0, name)
    offers = allgather_object({one: sizes[one] for one in sizes if one not in firsts}, name)
    holders: dict[str, int] = {}
    for holder, offer in enumerate([firsts, *offers[1:]]):
        holders |= {record: holder for record in offer if record not in holders}
    # In the order of the holders, which is also that in which an alltoall delivers.
    plan = {record: (offers[one] if one else firsts)[record] for record, one in holders.items()}
    for load in _loads(plan):
        own = []
        for part in load:
            if holders[part.record] == rank:
                own.append(sources[part.record].read(part.start, part.stop))
            elif part.record in sources and part.start == 0:
                sources[part.record].take_part()
        if holders[load[-1].record] == 0:
            yield from zip(load, own, strict=False)
            continue
        data = b"".join(own)
        work = _core.alltoall(data, [len(data)] + [0] * (size - 1), name, id_of(global_process_set))
        work.wait()
        if rank == 0:
            yield from _split(work.host_result(), load)


def broadcast(sources: Sources, reader: int, sinks: Sinks, name: str) -> None:
    """Fill every rank's sinks from the records that `reader` has. It is collective."""
    set_id, is_reader = id_of(global_process_set), _core.placement().rank == reader
    sizes = broadcast_object({record: one.size for record, one in sources.items()}, reader, name)
    wanted = array("b", [record in sinks for record in sizes])
    start_max(wanted, name, set_id).wait()
    for load in _loads(dict(itertools.compress(sizes.items(), wanted))):
        if is_reader:
            data = bytearray().join(sources[one.record].read(one.start, one.stop) for one in load)
        else:
            data = bytearray(sum(part.stop - part.start for part in load))
        _core.broadcast([data], reader, name, set_id).wait()
        pour(_split(memoryview(data), load), sinks)


def stream_of(sources: Mapping[str, Source]) -> Stream:
    """The records of this rank alone."""
    for load in _loads({record: source.size for record, source in sources.items()}):
        for part in load:
            yield part, sources[part.record].read(part.start, part.stop)


def pour(stream: Stream, sinks: Sinks) -> None:
    """Write each part of a stream to the sinks that want its record."""
    for part, data in stream:
        for sink in sinks.get(part.record, ()):
            sink.write(part.start, data)


def write(archive: zipfile.ZipFile, stream: Stream) -> None:
    for record, parts in itertools.groupby(stream, lambda one: one[0].record):
        with open_aligned(archive, f"{FOLDER}{record}") as member:
            for _, data in parts:
                member.write(data)


def open_aligned(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Start a member whose contents are aligned, by padding its header."""
    info = zipfile.ZipInfo(name)
    # The header has 30 bytes, the name, 20 for sizes of 64 bits, and 4 to announce the padding.
    padding = -(archive.start_dir + 54 + len(name)) % _ALIGNMENT
    info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    return archive.open(info, "w", force_zip64=True)


def sources_in(archive: zipfile.ZipFile) -> Sources:
    members = (info for info in archive.infolist() if info.filename.startswith(FOLDER))
    return {info.filename.removeprefix(FOLDER): _Member(archive, info) for info in members}


class _Member:
    """A record in a file."""

    def __init__(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
        self._archive, self._info = archive, info
        self.size = info.file_size

    def read(self, start: int, stop: int) -> memoryview:
        if start == 0:
            self._file = self._archive.open(self._info)
        data = self._file.read(stop - start)
        if stop == self.size:
            self._file.close()
        return memoryview(data)

    def take_part(self) -> None:
        pass


def _loads(sizes: Mapping[str, int]) -> Iterator[list[Part]]:
    """Cut the records into parts, and pack those into loads of at most BUFFER_SIZE bytes."""
    load: list[Part] = []
    filled = 0
    for record, size in sizes.items():
        for start in range(0, size or 1, BUFFER_SIZE):
            stop = min(start + BUFFER_SIZE, size)
            if filled + stop - start > BUFFER_SIZE:
                yield load
                load, filled = [], 0
            load.append(Part(record, start, stop))
            filled += stop - start
    if load:
        yield load


def _split(data: memoryview, load: Iterable[Part]) -> Stream:
    for part in load:
        length = part.stop - part.start
        yield part, data[:length]
        data = data[length:]
