"""Reading Abaqus and CalculiX input files through meshio.

meshio knows few of the names of elements, and goes wrong without a word on comments, several lists
of nodes and sets that are given in pieces. So it gets the file with plainer keyword lines.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.io.files import reading
from bayes_fem.io.mesh_files.groups import ElementSet, facets_of, with_sets
from bayes_fem.io.mesh_files.mesh_arrays import Block, MeshFile
from bayes_fem.io.mesh_files.meshio_files import mesh_file_of

# The families of elements, which end in their count of nodes, and meshio's name for each count.
_FAMILIES = {
    r"(?:C|DC|DCC|AC|EC|EMC|FC|Q)3D|SC": {
        4: "C3D4", 6: "C3D6", 8: "C3D8", 10: "C3D10", 15: "C3D15", 20: "C3D20"
    },
    r"CPE|CPEG|CPS|(?:DC|DCC|AC|EMC)2D|DS|S|(?:M|R|SFM)3D": {
        3: "CPS3", 4: "CPS4", 6: "CPE6", 8: "S8R", 9: "S9R5"
    },
    r"T[23]D|DCC?1D|AC1D|R2D": {2: "T3D2", 3: "T3D3"},
}  # fmt: skip
# These keywords make or move nodes and elements by rule.
_GENERATORS = ("NGEN", "NFILL", "NCOPY", "NMAP", "ELGEN", "ELCOPY")


@dataclass(frozen=True)
class _Section:
    """A keyword with its parameters, all but their values in capitals, and the lines below it.

    Within a part, `scope` is what the assembly puts before the part's names, such as "Part-1-1.".
    """

    keyword: str
    parameters: dict[str, str]
    lines: str
    scope: str = ""


def load_abaqus(path: Path) -> MeshFile:
    """Read the mesh with its element sets, surfaces and node sets, on this process alone."""
    import meshio

    with reading(path, "an Abaqus mesh", Exception):
        sections = list(_of_the_only_part(path, list(_sections(path))))
        nodes = "".join(each.lines for each in sections if each.keyword == "NODE")
        nodes = re.sub(r"(?m),[ \t]*$", "", nodes)
        elements = [each for each in sections if each.keyword == "ELEMENT"]
        text = [
            f"*NODE\n{nodes}",
            *(f"*ELEMENT,TYPE={_type(path, x)}\n{x.lines}" for x in elements),
        ]
        for number, each in enumerate(sections):
            if each.keyword in ("NSET", "ELSET"):
                text.append(f"*{each.keyword},{each.keyword}={number}\n{_numbers(each)}")
        mesh = meshio.abaqus.read(io.StringIO("".join(text)))
        file = mesh_file_of(path, mesh)
        blocks, sets = iter(file.blocks), _Sets()
        for number, each in enumerate(sections):
            if each.keyword == "ELEMENT":
                sets.add("ELSET", each, [next(blocks)])
            elif each.keyword == "ELSET":
                pairs = zip(file.blocks, mesh.cell_sets[str(number)], strict=False)
                sets.add("ELSET", each, [replace(x, nodes=x.nodes[rows]) for x, rows in pairs])
            elif each.keyword == "NSET":
                sets.add("NSET", each, [Block("point", mesh.point_sets[str(number)][:, None])])
            elif each.keyword == "SURFACE":
                sets.add("NAME", each, list(sets.sides(each)))
        return with_sets(file, sets.listed())


class _Sets:
    """The sets and surfaces so far. Abaqus ignores capitals, and adds to a set that it knows."""

    def __init__(self) -> None:
        self._members: dict[tuple[str, str], list[Block]] = defaultdict(list)
        self._names: dict[tuple[str, str], tuple[str, str]] = {}
        self._part_scope = ""

    def add(self, kind: str, section: _Section, blocks: list[Block]) -> None:
        """Add elements, and the sets that the lines name, to the set in the parameter `kind`."""
        self._part_scope = section.scope or self._part_scope
        if not (name := section.parameters.get(kind)):
            return
        for other in _entries(section.lines) if section.keyword == kind else ():
            blocks += [] if other.isdigit() else self._find(kind, other, section)
        self._members[key := (kind, (section.scope + name).upper())] += blocks
        if "INTERNAL" not in section.parameters:
            self._names.setdefault(key, (section.scope, name))

    def sides(self, surface: _Section) -> Iterator[Block]:
        """The facets of a surface, whose lines name a set and a side; or else its nodes."""
        for line in filter(str.strip, surface.lines.splitlines()):
            name, side, *_ = *_entries(line), ""
            if surface.parameters.get("TYPE", "").upper() == "NODE":
                yield from self._find("NSET", name, surface)
            elif re.fullmatch(r"[SE]\d", side.upper()):
                yield from (facets_of(x, int(side[1])) for x in self._find("ELSET", name, surface))
            elif not side:
                # Without a side, Abaqus takes the free faces of the elements.
                yield from (Block("point", x.nodes) for x in self._find("ELSET", name, surface))

    def listed(self) -> list[ElementSet]:
        """Those that the user named, with sets of nodes last so that surfaces go before them.

        A part's set has its scope before its name only if the assembly uses that name too.
        """
        of_assembly = {name.upper() for scope, name in self._names.values() if not scope}
        keys = sorted(self._names, key=lambda key: key[0] == "NSET")
        return [
            ElementSet(scope + name if name.upper() in of_assembly else name, self._members[key])
            for key, (scope, name) in zip(keys, map(self._names.__getitem__, keys), strict=True)
        ]

    def _find(self, kind: str, name: str, section: _Section) -> list[Block]:
        in_part = self._members[kind, (self._part_scope + name).upper()]
        if section.scope or "INSTANCE" in section.parameters:
            return in_part
        return self._members[kind, name.upper()] or in_part


def _sections(path: Path) -> Iterator[_Section]:
    for section in re.split(r"(?m)^[ \t]*\*", _text(path))[1:]:
        head, _, lines = section.partition("\n")
        keyword, *pairs = (each.partition("=") for each in head.split(","))
        parameters = {key.strip().upper(): value.strip(' \t"') for key, _, value in pairs}
        if "INPUT" in parameters and keyword[0].strip().upper() in ("NODE", "ELEMENT"):
            lines = _text(path.parent / parameters["INPUT"])
        yield _Section(keyword[0].strip().upper(), parameters, lines)


def _text(path: Path) -> str:
    """The file without its comments, and with the files that it includes."""
    with reading(path, "an Abaqus mesh"):
        text = path.read_text(encoding="utf-8-sig", errors="replace") + "\n"
    text = re.sub(r"(?m)^\*\*.*\n", "", text)
    include = r'(?im)^\*include\s*,\s*input\s*=\s*"?(.*?)"?\s*$'
    return re.sub(include, lambda found: _text(path.parent / found[1]), text)


def _of_the_only_part(path: Path, sections: list[_Section]) -> Iterator[_Section]:
    """The sections without the reference points of an assembly, which have numbers of their own."""
    keywords = [each.keyword for each in sections]
    if (count := max(keywords.count("PART"), keywords.count("INSTANCE"))) > 1:
        raise InputError(
            f"{path}: it has {count} parts or instances, which share no nodes; merge them into "
            "one (in Abaqus/CAE: Instance > Merge/Cut), and delete the others"
        )
    names = {each.keyword: each.parameters.get("NAME", "") for each in sections}
    scope, is_in_assembly = "", False
    for each in sections:
        is_moved = each.keyword in ("INSTANCE", "SYSTEM") and any(map(float, _entries(each.lines)))
        is_polar = each.keyword == "NODE" and each.parameters.get("SYSTEM", "R").upper() != "R"
        if is_moved or is_polar or each.keyword in _GENERATORS:
            raise InputError(
                f"{path}: *{each.keyword} moves or generates a part of the mesh, which is not "
                "supported; save a mesh that lists all its nodes where they are"
            )
        if each.keyword in ("ASSEMBLY", "INSTANCE", "END INSTANCE"):
            is_in_assembly = each.keyword != "INSTANCE"
        if each.keyword in ("PART", "INSTANCE"):
            scope = f"{names.get('INSTANCE') or names.get('PART')}."
        elif each.keyword in ("END PART", "END INSTANCE"):
            scope = ""
        is_apart = each.keyword in ("NODE", "NSET", "ELEMENT") and "INSTANCE" not in each.parameters
        if not (is_in_assembly and is_apart):
            yield from _with_single_elements_as_sets(replace(each, scope=scope))


def _with_single_elements_as_sets(section: _Section) -> Iterator[_Section]:
    """A surface may list elements by their numbers, which become a hidden set for each side."""
    if section.keyword == "SURFACE" and section.parameters.get("TYPE", "").upper() != "NODE":
        rows = [[*_entries(line), ""] for line in section.lines.splitlines() if line.strip()]
        lines = [",".join(row) for row in rows if not row[0].isdigit()]
        for side in sorted({row[1] for row in rows if row[0].isdigit()}):
            name = f"{section.parameters.get('NAME')}#{side}"
            numbers = ",".join(row[0] for row in rows if row[0].isdigit() and row[1] == side)
            yield _Section("ELSET", {"ELSET": name, "INTERNAL": ""}, numbers, section.scope)
            lines.append(f"{name},{side}")
        section = replace(section, lines="\n".join(lines))
    yield section


def _entries(lines: str) -> list[str]:
    return [entry for each in re.split(r"[,\n]", lines) if (entry := each.strip(' \t"'))]


def _numbers(section: _Section) -> str:
    """The line of the numbers in a set, with any ranges written out."""
    numbers = [each for each in _entries(section.lines) if each.isdigit()]
    if "GENERATE" in section.parameters:
        ranges = [[*map(int, _entries(x)), 1] for x in section.lines.splitlines() if x.strip()]
        numbers = np.concatenate([np.arange(x[0], x[1] + 1, x[2]) for x in ranges]).tolist()
    return ",".join(map(str, numbers)) + "\n"


def _type(path: Path, element: _Section) -> str:
    name = element.parameters.get("TYPE", "").upper()
    if "AX" in name:
        raise InputError(
            f"{path}: its elements {name} are axisymmetric, but a 2D mesh is solved as a plane. "
            "To keep the symmetry, change their type to a plane one such as DC2D4, and multiply "
            "each coefficient, source and flux of the equation by the radius x"
        )
    for family, names in _FAMILIES.items():
        if found := re.match(rf"(?:{family})(\d+)", name):
            return names.get(int(found[1]), name)
    return name
