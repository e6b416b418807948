"""The elements of a `.msh` file of version 2, each with the physical tag on its own line.

gmsh moves these tags to the geometric entities as it reads, which merges groups that share one.
meshio keeps them, but refuses a file in which only some elements have tags or data.
"""

import re
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

type Numbers = NDArray[np.int64]

_HEADER = re.compile(rb"\$MeshFormat\s+(\S+)\s+(\d)\s+\d+[ \t\r]*\n")
_ELEMENTS = re.compile(rb"\$Elements\s+(\d+)[ \t\r]*\n")


def is_version_2(head: bytes) -> bool:
    """Return whether the first bytes of a `.msh` file declare version 2 of the format."""
    header = _HEADER.match(head)
    return header is not None and header[1].startswith(b"2")


def elements(
    content: bytes, node_count: Callable[[int], int]
) -> Iterator[tuple[int, Numbers, Numbers]]:
    """Yield for each element type: gmsh's number for it, rows of nodes, and tags (0 for none).

    Args:
        content: The whole file, text or binary, which gmsh has accepted.
        node_count: Gives the number of nodes of a type of element.
    """
    header = _HEADER.match(content)
    assert header is not None
    for section in _ELEMENTS.finditer(content):
        body = content[section.end() : content.index(b"$EndElements", section.end())]
        if header[2] == b"0":
            stream = np.fromstring(body, dtype=np.int64, sep=" ")
            records = _text_records(stream, int(section[1]), node_count)
        else:
            is_little_endian = content[header.end()] == 1
            words = np.frombuffer(body, "<i4" if is_little_endian else ">i4", len(body) // 4)
            stream = words.astype(np.int64)
            records = _binary_records(stream, int(section[1]), node_count)
        kinds, tag_counts, starts = records
        for kind in np.unique(kinds).tolist():
            first_tag, count = starts[kinds == kind], tag_counts[kinds == kind]
            nodes = stream[(first_tag + count)[:, None] + np.arange(node_count(kind))]
            # A negative tag only says that the element is reversed in its group.
            yield kind, nodes, np.where(count > 0, np.abs(stream[first_tag]), 0)


def _text_records(
    stream: Numbers, count: int, node_count: Callable[[int], int]
) -> tuple[Numbers, Numbers, Numbers]:
    """Each element's type, count of tags, and the position of its tags in `stream`.

    A record is: number, type, count of tags, the tags, the nodes.
    """
    words, starts, at = stream.data, [], 0
    for _ in range(count):
        starts.append(at)
        at += 3 + words[at + 2] + node_count(words[at + 1])
    first = np.array(starts, dtype=np.int64)
    return stream[first + 1], stream[first + 2], first + 3


def _binary_records(
    stream: Numbers, count: int, node_count: Callable[[int], int]
) -> tuple[Numbers, Numbers, Numbers]:
    """Each element's type, count of tags, and the position of its tags in `stream`.

    A run is: type, count of records, count of tags, then records of number, tags and nodes.
    """
    words, runs, at = stream.data, [], 0
    starts: list[int] = []
    while len(starts) < count:
        width = 1 + words[at + 2] + node_count(words[at])
        end = at + 3 + width * words[at + 1]
        runs.append(at)
        starts += range(at + 4, end, width)
        at = end
    heads = np.array(runs, dtype=np.int64)
    heads = np.repeat(heads, stream[heads + 1])
    return stream[heads], stream[heads + 2], np.array(starts, dtype=np.int64)
