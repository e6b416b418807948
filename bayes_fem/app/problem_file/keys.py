"""The keys of a problem file and what each may hold. They are explained in docs/problem-file.md."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from bayes_fem.app.problem_file.values import (
    FIT,
    FIT_VERTICAL,
    BoundaryConditions,
    ByTag,
    CellTags,
    ColumnFormula,
    FileName,
    Fittable,
    Formula,
    FormulaOrMatrix,
    Interval,
    Length,
    MatrixOrFit,
    PetscOption,
    Point,
    PointsOrFile,
    Power,
    SolverName,
    Tolerance,
    Vector,
    listed,
)
from bayes_fem.io.expressions import Expression
from bayes_fem.linalg.options import Method

Computable = Literal["std", "state_std", "point_std", "trace", "spc", "evidence", "loo"]

_PDE_KEYS = ("diffusivity", "velocity", "source", "walls")
_MATERN_KEYS = ("range", "sd", "smoothness", "boundary", "anisotropy")
_CORRELATION_KEYS = ("correlation_length", "correlation_matrix")


def _squarable(value: Fittable) -> Fittable:
    if value != FIT and not 1e-150 <= value <= 1e150:
        raise ValueError(f"should be between 1e-150 and 1e150, not {value}")
    return value


def _printable_names[T](tables: dict[str, T]) -> dict[str, T]:
    for name in tables:
        if not name.strip() or not name.isprintable() or len(name) > 100:
            raise ValueError(f"a name has 1 to 100 printable characters, unlike {name!r:.60}")
    return tables


class TomlTable(BaseModel):
    """The base of every table of a problem file: immutable, and with no unknown keys."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, frozen=True, defer_build=True
    )

    def given(self, *keys: str) -> list[str]:
        """Return those of `keys` that the file sets itself, rather than leaving to a default."""
        return [key for key in keys if key in self.model_fields_set]

    @property
    def fitted(self) -> list[str]:
        """The keys of this table that are to be fitted."""
        return [key for key, value in self if value in (FIT, FIT_VERTICAL)]


class AxesTable(TomlTable):
    """`mesh.columns`: the heading or expression that gives each coordinate of an outline."""

    x: ColumnFormula | None = None
    y: ColumnFormula | None = None

    @property
    def named(self) -> dict[str, str]:
        """The heading or expression for each role that the file sets."""
        return self.model_dump(exclude_none=True)


class MeshTable(TomlTable):
    """`[mesh]`: a box, a mesh file, an outline to fill, or else a mesh around the sensors."""

    cells: Annotated[list[int], BeforeValidator(listed)] | None = None
    extent: list[Point] | None = None
    cell_type: Literal["simplex", "tensor"] | None = None
    file: FileName | None = None
    cracks: bool | None = None
    cell_tags: str | None = None
    facet_tags: str | None = None
    outline: FileName | None = None
    size: Length | None = None
    holes: Annotated[list[FileName], BeforeValidator(listed)] | None = None
    columns: AxesTable | None = None
    padding: Annotated[float, Field(ge=0)] | None = None
    degree: int = Field(default=1, ge=1, le=3)
    mass: Literal["consistent", "lumped"] = "consistent"
    estimate_error: bool = True
    tolerance: Annotated[float, Field(gt=0)] | None = None
    max_unknowns: Annotated[int, Field(ge=1)] | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = self.given("cells", "file", "outline")
        if len(sources) > 1:
            raise ValueError("give one of cells, file and outline")
        homes = dict.fromkeys(["extent", "cell_type"], "cells")
        homes |= dict.fromkeys(["holes", "columns"], "outline")
        homes |= dict.fromkeys(["cracks", "cell_tags", "facet_tags"], "file")
        if self.cells is not None or self.file:
            homes |= dict.fromkeys(["size", "padding"], "outline")
        for key in self.given(*homes):
            if homes[key] not in sources:
                other = f", not with {sources[0]}" if sources else ""
                raise ValueError(f"{key} goes with {homes[key]}{other}")
        return self

    @model_validator(mode="after")
    def _tolerance_has_estimate(self) -> Self:
        if not self.estimate_error and (keys := self.given("tolerance", "max_unknowns")):
            raise ValueError(f"{keys[0]} needs the estimate, so leave out estimate_error = false")
        if self.max_unknowns and self.tolerance is None and not self.is_left_to_program:
            raise ValueError("max_unknowns is the limit of refinement, and goes with tolerance")
        return self

    @property
    def is_left_to_program(self) -> bool:
        """Whether the program chooses the size of the cells, and so answers for their error."""
        return self.follows_range and self.size is None

    @property
    def is_around_points(self) -> bool:
        """Whether no domain is given, so that a mesh is generated around the sensors."""
        return not self.given("cells", "file", "outline")

    @property
    def follows_range(self) -> bool:
        """Whether the prior's range sets the size of the cells or the padding."""
        return self.is_around_points or (self.outline is not None and self.size is None)


class ForwardTable(TomlTable):
    """`[forward]`: the operator A, as (A0^power + q)^outer_power or as advection-diffusion."""

    power: Power = 1
    q: ByTag[Formula] = 0.0
    outer_power: Power = 1
    diffusivity: ByTag[FormulaOrMatrix] | None = None
    velocity: ByTag[Vector] | None = None
    source: ByTag[Formula] | None = None
    walls: BoundaryConditions | None = None

    @model_validator(mode="after")
    def _pde_has_no_powers(self) -> Self:
        if self.is_pde and (self.power, self.outer_power) != (1, 1):
            raise ValueError(f"with {self.given(*_PDE_KEYS)[0]}, power and outer_power must be 1")
        return self

    @property
    def is_pde(self) -> bool:
        """Whether A is an advection-diffusion operator, rather than a power of A0 plus q."""
        return bool(self.given(*_PDE_KEYS))


class PriorTable(TomlTable):
    """`[prior]`: N(0, tau² A0^-alpha) or a Matérn field, with an optional mean and trend."""

    alpha: Fittable = 2.0
    tau: Fittable = 1.0
    range: Fittable | None = None
    sd: Annotated[Fittable, AfterValidator(_squarable)] | None = None
    smoothness: Fittable = 1.0
    boundary: ByTag[Literal["robin", "neumann", "dirichlet"]] = "robin"
    anisotropy: MatrixOrFit | None = None
    mean: Formula | None = None
    trend: Annotated[list[ColumnFormula], BeforeValidator(listed)] = []

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        matern, spectral = self.given(*_MATERN_KEYS), self.given("alpha", "tau")
        if matern and spectral:
            raise ValueError(f"{matern[0]} is for a Matérn prior, which takes no {spectral[0]}")
        if matern and len(self.given("range", "sd")) < 2:
            raise ValueError('a Matérn prior needs range and sd, each a number or "fit"')
        return self

    @property
    def is_matern(self) -> bool:
        """Whether the prior is a Matérn field, rather than a power of A0."""
        return self.range is not None

    @property
    def scale_key(self) -> str:
        """The key that holds the prior's scale: "sd" for a Matérn field, and otherwise "tau"."""
        return "sd" if self.is_matern else "tau"

    @property
    def scale(self) -> Fittable:
        """The factor that multiplies draws from the prior, or "fit"."""
        return self.tau if self.sd is None else self.sd

    @property
    def unused(self) -> set[str]:
        """The keys that belong to the other kind of prior, and so do not apply."""
        return {"alpha", "tau"} if self.is_matern else set(_MATERN_KEYS)


class NoiseTable(TomlTable):
    """`[noise]`: the level of the observation noise, and its colour or correlation."""

    n: Fittable | None = None
    sd: Annotated[Fittable, AfterValidator(_squarable)] | None = None
    power: Power = 0
    r: Formula = 0.0
    correlation_length: Length | None = None
    correlation_matrix: FileName | None = None

    @model_validator(mode="after")
    def _one_level(self) -> Self:
        for keys in (("n", "sd"), _CORRELATION_KEYS):
            if len(self.given(*keys)) > 1:
                raise ValueError(f"give {' or '.join(keys)}, not both")
        return self

    @property
    def has_level(self) -> bool:
        """Whether the file gives `n` or `sd`, as a number or as "fit"."""
        return bool(self.given("n", "sd"))

    @property
    def precision(self) -> float | None:
        """The noise precision n = 1/sd², or None if it is not given or is to be fitted."""
        if self.n == FIT or self.sd == FIT:
            return None
        return self.n if self.sd is None else self.sd**-2

    @property
    def is_white(self) -> bool:
        """Whether `power` and `r` are both zero, so that the noise on a field is white."""
        return self.power == 0 and Expression(self.r).constant == 0


class HyperpriorTable(TomlTable):
    """`[hyperprior]`: 95% prior intervals of the hyperparameters, and the number of draws."""

    tau: Interval | None = None
    sd: Interval | None = None
    noise_sd: Interval | None = None
    draws: int = Field(default=1000, ge=4, le=100_000, multiple_of=4)


class ColumnsTable(AxesTable):
    """`data.columns` or `output.columns`: the heading or expression for each role of a column."""

    z: ColumnFormula | None = None
    value: ColumnFormula | None = None
    sd: ColumnFormula | None = None


class DataTable(TomlTable):
    """`[data]`: where the observations come from, or the truth to simulate them from."""

    expression: Formula | None = None
    field: FileName | None = None
    field_name: str | None = None
    sensors: FileName | None = None
    columns: ColumnsTable = ColumnsTable()
    missing: Annotated[list[float], BeforeValidator(listed)] | None = None
    plane: bool = False
    globe: Literal[True] | None = None
    replicates: bool = False
    truth: Formula | None = None
    noise_sd: Annotated[Length, AfterValidator(_squarable)] | None = None
    region: CellTags | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = self.given("expression", "field", "sensors", "truth")
        if len(sources) != 1 and sources != ["sensors", "truth"]:
            found = f", not {' and '.join(sources)}" if sources else ""
            raise ValueError(f"give one of expression, field, sensors and truth{found}")
        if self.columns != ColumnsTable() and not self.given("field", "sensors"):
            raise ValueError("columns goes with sensors or field")
        if self.plane and self.globe:
            raise ValueError("give plane or globe, not both")
        if self.field_name and not self.field:
            raise ValueError("field_name goes with field")
        if self.noise_sd and self.truth is None:
            raise ValueError("noise_sd is the noise of simulated data, and goes with truth")
        if self.region and self.sensors:
            raise ValueError("region limits an observed field; it does not go with sensors")
        return self

    @property
    def is_given(self) -> bool:
        """Whether the file has this table. Some commands need no data."""
        return bool(self.model_fields_set)


class FunctionalTable(TomlTable):
    """An entry of `output.functionals`: a weighted integral of u or the state over some cells."""

    tag: CellTags | None = None
    weight: Formula = 1.0
    of: Literal["u", "state"] = "u"


class ToleranceTable(TomlTable):
    """`output.rtol`: the relative standard error allowed in each randomised estimate."""

    std: Tolerance = 0.03
    trace: Tolerance = 0.005
    spc: Tolerance = 0.005
    evidence: Tolerance = 0.01


class OutputTable(TomlTable):
    """`[output]`: what to compute and save besides the posterior mean."""

    points: PointsOrFile = []
    columns: ColumnsTable = ColumnsTable()
    compute: Annotated[list[Computable], BeforeValidator(listed)] = ["std"]
    samples: int = Field(default=0, ge=0, le=10_000)
    level: float = Field(default=0.95, gt=0, le=0.999999999)
    threshold: float | None = None
    rtol: ToleranceTable = ToleranceTable()
    functionals: Annotated[dict[str, FunctionalTable], AfterValidator(_printable_names)] = {}
    plots: bool = True

    @model_validator(mode="after")
    def _threshold_has_std(self) -> Self:
        if self.threshold is not None and not self.has_point_std:
            raise ValueError('threshold needs "std" or "point_std" in compute')
        return self

    @property
    def has_point_std(self) -> bool:
        """Whether the standard deviation at the output points is asked for."""
        return "std" in self.compute or "point_std" in self.compute


class SolverTable(TomlTable):
    """`[solver]`: how accurately, by what means and in how much memory to solve."""

    rtol: float = 1e-6
    name: SolverName | None = None
    method: Method = "auto"
    memory: Annotated[float, Field(gt=0)] | None = None
    petsc: dict[str, PetscOption] = {}


class ProblemSpec(TomlTable):
    """The contents of a problem file for `solve`. Subclasses adapt it to the other commands."""

    needs_noise_level: ClassVar[bool] = True
    mesh: MeshTable = MeshTable()
    forward: ForwardTable | None = None
    prior: PriorTable = PriorTable()
    noise: NoiseTable = NoiseTable()
    hyperprior: HyperpriorTable | None = None
    data: DataTable
    output: OutputTable = OutputTable()
    solver: SolverTable = SolverTable()

    @model_validator(mode="after")
    def _noise_fits_data(self) -> Self:
        if self.data.sensors and not self.noise.is_white:
            raise ValueError("noise: power and r colour a field; sensors take correlation_length")
        if self.needs_noise_level and not self.data.sensors and not self.noise.has_level:
            raise ValueError("noise.n is missing")
        if not self.noise.is_white and (others := self._keys_with_other_operators()):
            raise ValueError(f"noise: power and r do not go with {others[0]}")
        return self

    @model_validator(mode="after")
    def _data_suffice(self) -> Self:
        if "spc" in self.output.compute and self.data.truth is None:
            raise ValueError('output.compute: "spc" needs data.truth')
        if self.noise.fitted and self.data.truth is not None and self.data.noise_sd is None:
            raise ValueError("data.noise_sd is missing: simulated data need a known noise level")
        if self.data.sensors:
            return self
        if self.mesh.is_around_points:
            raise ValueError("mesh: give cells, file or outline; only sensors can do without")
        for_sensors = [
            *(f'noise.{key} = "fit"' for key in self.noise.fitted if self.needs_noise_level),
            *(["prior.trend"] if self.prior.trend else []),
            *(f"noise.{key}" for key in self.noise.given(*_CORRELATION_KEYS)),
            *(['output.compute: "loo"'] if "loo" in self.output.compute else []),
        ]
        if for_sensors:
            raise ValueError(f"{for_sensors[0]} needs data.sensors")
        return self

    @model_validator(mode="after")
    def _hyperprior_has_unknowns(self) -> Self:
        if self.hyperprior is None:
            return self
        scale = self.prior.scale_key
        unknown = [scale] * (self.prior.scale == FIT) + ["noise_sd"] * bool(self.noise.fitted)
        if not unknown:
            raise ValueError(f'hyperprior: it needs prior.{scale} or noise.sd to be "fit"')
        for key in self.hyperprior.given("tau", "sd", "noise_sd"):
            if key not in unknown:
                home = "noise.sd" if key == "noise_sd" else f"prior.{key}"
                raise ValueError(f'hyperprior.{key}: it needs {home} to be "fit"')
        if gaussian_only := {"spc", "evidence"} & set(self.output.compute):
            raise ValueError(f'output.compute: "{min(gaussian_only)}" does not go with hyperprior')
        return self

    @model_validator(mode="after")
    def _outline_has_size(self) -> Self:
        if self.mesh.outline and self.mesh.size is None and not self.prior.is_matern:
            raise ValueError("mesh: outline needs size, the length of the cells' edges")
        return self

    @property
    def fitted(self) -> list[str]:
        """The full names of the keys whose value is "fit", such as "prior.range"."""
        return [f"prior.{key}" for key in self.prior.fitted] + [
            f"noise.{key}" for key in self.noise.fitted
        ]

    @property
    def is_mesh_free(self) -> bool:
        """Whether this is kriging with a Matérn prior and no walls, so the mesh only shows it."""
        has_walls = self.forward or self.mesh.holes or self.prior.boundary != "robin"
        is_kriging = self.prior.is_matern and (self.data.sensors or not self.data.is_given)
        is_allowed = self.mesh.follows_range and self.solver.name in (None, "kriging")
        return bool(is_kriging and is_allowed and not has_walls)

    @property
    def needs_sensor_values(self) -> bool:
        """Whether the sensor file must have values."""
        return self.data.truth is None

    def record(self) -> dict[str, Any]:
        """Return the contents as plain data for summary.json, with the defaults filled in."""
        return self.model_dump(exclude_none=True, exclude={"prior": self.prior.unused})

    def _keys_with_other_operators(self) -> list[str]:
        """Return the keys given that keep A, the prior or the data from being functions of A0."""
        return [
            *(f"forward.{key}" for key in (self.forward.given(*_PDE_KEYS) if self.forward else [])),
            *(f"prior.{key}" for key in self.prior.given(*_MATERN_KEYS)),
            *(f"data.{key}" for key in self.data.given("region")),
        ]


class DesignSpec(ProblemSpec):
    """A problem file for `design`, which may have no data, or sensors without readings."""

    data: DataTable = DataTable.model_construct()

    @model_validator(mode="after")
    def _fit_has_data(self) -> Self:
        if self.fitted and not self.data.is_given:
            raise ValueError(f'{self.fitted[0]} = "fit" needs [data]')
        return self

    @property
    def needs_sensor_values(self) -> bool:
        """Whether the sensor file must have values, which only a fit needs."""
        return bool(self.fitted) and super().needs_sensor_values


class StudySpec(ProblemSpec):
    """A problem file for `refine`, restricted to the model that the theory covers."""

    uses_tau_and_noise_level: ClassVar[bool] = True

    @model_validator(mode="after")
    def _is_the_model_of_the_theory(self) -> Self:
        beyond = [
            *self._keys_with_other_operators(),
            *(f"prior.{key}" for key in self.prior.given("mean", "trend")),
            *(f"noise.{key}" for key in self.noise.given(*_CORRELATION_KEYS)),
            *(["forward.q by tag"] if self.forward and isinstance(self.forward.q, dict) else []),
            *self.given("hyperprior"),
            *(["a mesh made around the sensors"] if self.mesh.is_around_points else []),
            *(
                f'{key} = "fit"'
                for key in self.fitted
                if self.uses_tau_and_noise_level or key == "prior.alpha"
            ),
        ]
        if beyond:
            raise ValueError(
                f"{beyond[0]} is for solve and design; this command studies "
                "A = (A0^power + q)^outer_power with a given prior N(0, tau^2 A0^-alpha)"
            )
        return self


class ModelOnlySpec(StudySpec):
    """A problem file for `rates` and `contraction`, which need no data, tau or noise level."""

    needs_noise_level = uses_tau_and_noise_level = False
    data: DataTable = DataTable.model_construct()
