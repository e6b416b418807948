"""The kinds of value that the keys of a problem file hold."""

import math
from typing import Annotated, Any, Final, Literal, TypeGuard

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from bayes_fem.errors import InputError
from bayes_fem.io.expressions import Expression
from bayes_fem.solvers.plan import candidates

FIT: Final = "fit"
FIT_VERTICAL: Final = "fit vertical"
# pydantic puts these labels of a union's members into an error's location, among the real keys.
# The key under which the tables `[data.NAME]` are gathered is left out of messages, too.
NAMED_SETS: Final = "(sets)"
UNION_LABELS = ("", "(file)", "(list)", "(table)", "(text)", NAMED_SETS)

_BOUNDARY_CONDITION_KEYS = ({"dirichlet"}, {"neumann"}, {"robin"}, {"robin", "value"})


def listed(value: object) -> object:
    """Wrap a single value in a list, so that the file may leave out the brackets."""
    return value if isinstance(value, list) else [value]


def fixed(value: float | Literal["fit"]) -> float:
    """Return `value` as a number, or raise an `InputError` if it is "fit"."""
    if value == FIT:
        raise InputError('a number is needed here, not "fit"')
    return value


def squarable[T: (float, float | Literal["fit"])](value: T) -> T:
    """Refuse a standard deviation whose square would overflow."""
    if not isinstance(value, str) and not 1e-150 <= value <= 1e150:
        raise ValueError(f"should be between 1e-150 and 1e150, not {value}")
    return value


def printable_names[T](tables: dict[str, T]) -> dict[str, T]:
    """Refuse names that could not be shown in a line of a report."""
    for name in tables:
        if not name.strip() or not name.isprintable() or len(name) > 100:
            raise ValueError(f"a name has 1 to 100 printable characters, unlike {name!r:.60}")
    return tables


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _number_or_text(value: object) -> float | str:
    if isinstance(value, str) or _is_number(value):
        return value
    raise ValueError(f"should be a number or an expression in quotes, not {value!r:.60}")


def _formula(value: object) -> object:
    Expression(_number_or_text(value))
    return value


def _open_formula(value: object) -> object:
    return value if isinstance(value, str) else _formula(value)


def _positive_or_fit(value: object) -> object:
    if value != FIT and not (_is_number(value) and 0 < value < math.inf):
        raise ValueError(f'should be greater than 0 and finite, or "fit", not {value!r:.60}')
    return value


def _interval(value: object) -> object:
    if isinstance(value, list) and len(value) == 2 and all(map(_is_number, value)):
        low, high = value
        if 0 <= low < high / 1.01 and 1e-150 < high < 1e150:
            return value
    raise ValueError(f"should be [low, high] with 0 ≤ low < high, not {value!r:.60}")


def _time_or_period(value: object) -> object:
    ends: list[Any] = value if isinstance(value, list) else [value]
    are_finite = all(_is_number(end) and math.isfinite(end) for end in ends)
    if not are_finite or (ends is value and not (len(ends) == 2 and ends[0] < ends[1])):
        raise ValueError(f"should be a time, or [start, end] with start < end, not {value!r:.60}")
    return value


def _petsc_option(value: object) -> object:
    if not isinstance(value, str | int | float):
        raise ValueError(f"should be text, a number, true or false, not {value!r}")
    return value


def _solver_name(name: str) -> str:
    candidates(name)
    return name


def _cell_tag(value: object) -> object:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"should be the number or the name of a group of cells, not {value!r}")
    return value


def _zones(value: object) -> object:
    if value is True:
        return value
    if not isinstance(value, list) or not value or [] in value:
        raise ValueError(f"should be true, or a list with a group for each zone, not {value!r:.60}")
    return [list(map(_cell_tag, zone if isinstance(zone, list) else [zone])) for zone in value]


def _group_values(value: object) -> object:
    """Turn a list of groups into a table of them without values."""
    if isinstance(value, list) and value:
        if len({str(_cell_tag(group)) for group in value}) < len(value):
            raise ValueError("a group is listed twice")
        return dict.fromkeys(map(str, value))
    if value and isinstance(value, str | dict):
        return value
    raise ValueError(
        "should be a value for each group, as in {top = 1.5}, a list of groups, or the path of a "
        f"table, not {value!r:.60}"
    )


def _direction(value: object) -> object:
    if value in ("x", "y", "z"):
        return value
    if not isinstance(value, list) or not 1 <= len(value) <= 3:
        raise ValueError(f'should be "x", "y", "z" or a list of components, not {value!r:.60}')
    return [str(_number_or_text(each)) for each in value]


def _boundary_condition(value: object) -> object:
    if value in ("dirichlet", "neumann"):
        return {value: 0}
    if not isinstance(value, dict) or set(value) not in _BOUNDARY_CONDITION_KEYS:
        raise ValueError(
            'a wall is "dirichlet", "neumann", {dirichlet = VALUE}, {neumann = FLUX} or '
            f"{{robin = COEFFICIENT, value = VALUE}}, not {value!r:.60}"
        )
    return value


def _boundary_conditions(value: object) -> object:
    """Turn a single boundary condition into a table that applies it to the whole boundary."""
    return (
        value
        if isinstance(value, dict) and set(value) not in _BOUNDARY_CONDITION_KEYS
        else {"others": value}
    )


def _label_if(kind: type, label: str) -> Discriminator:
    """Choose the union's member `label` for values of type `kind`, and otherwise the member ""."""

    def label_of(value: object) -> str:
        return label if isinstance(value, kind) else ""

    return Discriminator(label_of)


Formula = Annotated[float | str, BeforeValidator(_formula)]
# It may use t or unknowns, so its names are checked once all the tables of the file are known.
OpenFormula = Annotated[float | str, BeforeValidator(_open_formula)]
# Its names are checked against a table's columns when that is read.
ColumnFormula = Annotated[str, BeforeValidator(lambda value: str(_number_or_text(value)))]
Fittable = Annotated[float | Literal["fit"], BeforeValidator(_positive_or_fit)]
Scale = Annotated[Fittable, AfterValidator(squarable)]
Interval = Annotated[list[float], BeforeValidator(_interval)]
TimeOrPeriod = Annotated[float | list[float], BeforeValidator(_time_or_period)]
Length = Annotated[float, Field(gt=0)]
Power = Annotated[float, Field(ge=0)]
Tolerance = Annotated[float, Field(ge=1e-6, lt=1)]
PetscOption = Annotated[str | bool | int | float, BeforeValidator(_petsc_option)]
SolverName = Annotated[str, AfterValidator(_solver_name)]
FileName = Annotated[str, Field(min_length=1)]
Point = Annotated[list[float], BeforeValidator(listed)]
Matrix = list[list[float]]
CellTags = Annotated[
    list[Annotated[int | str, BeforeValidator(_cell_tag)]],
    BeforeValidator(listed),
    Field(min_length=1),
]
PointsOrFile = Annotated[
    Annotated[list[Point], Tag("")] | Annotated[FileName, Tag("(file)")], _label_if(str, "(file)")
]
LengthOrName = Annotated[
    Annotated[Length, Tag("")] | Annotated[str, Tag("(text)")], _label_if(str, "(text)")
]
FormulaOrMatrix = Annotated[
    Annotated[OpenFormula, Tag("")] | Annotated[Matrix, Tag("(list)")], _label_if(list, "(list)")
]
MatrixOrFit = Annotated[
    Annotated[Matrix, Tag("")] | Annotated[Literal["fit", "fit vertical"], Tag("(text)")],
    _label_if(str, "(text)"),
]
FormulaOrList = Annotated[
    Annotated[OpenFormula, Tag("")] | Annotated[list[float], Tag("(list)")],
    _label_if(list, "(list)"),
]
ScaleOrList = Annotated[
    Annotated[Scale, Tag("")] | Annotated[list[Length], Tag("(list)")], _label_if(list, "(list)")
]
Truth = Annotated[
    Annotated[FormulaOrList, Tag("")] | Annotated[dict[str, FormulaOrList], Tag("(table)")],
    _label_if(dict, "(table)"),
]
Zones = Annotated[Literal[True] | list[list[int | str]], BeforeValidator(_zones)]
GroupValues = Annotated[
    Annotated[dict[str, float | None], Tag("")] | Annotated[FileName, Tag("(file)")],
    _label_if(str, "(file)"),
    BeforeValidator(_group_values),
]
Direction = Annotated[str | list[str], BeforeValidator(_direction)]
Vector = Annotated[list[OpenFormula], BeforeValidator(listed)]
BoundaryCondition = Annotated[dict[str, OpenFormula], BeforeValidator(_boundary_condition)]
BoundaryConditions = Annotated[
    dict[str, BoundaryCondition], BeforeValidator(_boundary_conditions), Field(min_length=1)
]

type ByTag[T] = Annotated[
    Annotated[T, Tag("")] | Annotated[dict[str, T], Field(min_length=1), Tag("(table)")],
    _label_if(dict, "(table)"),
]
