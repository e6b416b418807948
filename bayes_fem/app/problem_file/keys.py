"""A whole problem file, as each command takes it. docs/problem-file.md explains the keys."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, model_validator

from bayes_fem.app.problem_file.data import DataTable
from bayes_fem.app.problem_file.forward import PDE_KEYS, STATE, EquationTable, ForwardTable, Term
from bayes_fem.app.problem_file.grids import WithGrids
from bayes_fem.app.problem_file.inference import InferenceTable
from bayes_fem.app.problem_file.mesh import MeshTable
from bayes_fem.app.problem_file.noise import (
    CORRELATION_KEYS,
    LIKELIHOOD_KEYS,
    ErrorsTable,
    NoiseTable,
)
from bayes_fem.app.problem_file.nonlinear_rules import check_inference, check_likelihoods
from bayes_fem.app.problem_file.output import OutputTable
from bayes_fem.app.problem_file.prior import MATERN_KEYS, HyperpriorTable, PriorTable
from bayes_fem.app.problem_file.rules import check_data, check_model, check_output, without_added_u
from bayes_fem.app.problem_file.solver import SolverTable
from bayes_fem.app.problem_file.table import TomlTable
from bayes_fem.app.problem_file.values import (
    Fittable,
    printable_names,
)
from bayes_fem.io.expressions import Expression

# Data with these keys are neither values of the state at points nor a field of it on cells.
OTHER_DATA_KEYS = ("gradients", "rays", "averages", "fluxes", "facets", "of")


class ProblemSpec(WithGrids):
    """The contents of a problem file for `solve`. Subclasses adapt it to the other commands."""

    needs_noise_level: ClassVar[bool] = True
    mesh: MeshTable = MeshTable()
    forward: ForwardTable | None = None
    experiments: Annotated[dict[str, EquationTable], AfterValidator(printable_names)] = {}
    prior: PriorTable = PriorTable()
    unknowns: dict[str, PriorTable] = {}
    noise: NoiseTable = NoiseTable()
    hyperprior: HyperpriorTable | None = None
    data: DataTable
    inference: InferenceTable = InferenceTable()
    output: OutputTable = OutputTable()
    solver: SolverTable = SolverTable()

    @model_validator(mode="before")
    @classmethod
    def _added_u_left_out(cls, document: Any) -> Any:
        return without_added_u(document)

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        check_model(self)
        check_likelihoods(self)
        check_data(self)
        check_output(self)
        check_inference(self)
        return self

    @cached_property
    def priors(self) -> dict[str, PriorTable]:
        """The table of each unknown, by its name. `[prior]` is that of u."""
        has_u = not self.unknowns or self.prior.model_fields_set - {"trend"}
        return ({"u": self.prior} if has_u else {}) | self.unknowns

    def prior_key(self, name: str) -> str:
        """The key of an unknown's table."""
        return f"unknowns.{name}" if name in self.unknowns else "prior"

    @cached_property
    def equations(self) -> dict[str, ForwardTable]:
        """That of each experiment by its name, or the only one by ""; empty without a model."""
        if self.forward is None:
            return {}
        changed = {name: self.forward.changed_by(each) for name, each in self.experiments.items()}
        return changed or {"": self.forward}

    def expression(self, formula: float | str) -> Expression:
        """Parse a formula of `[forward]`, which may use the time, the unknowns and the state."""
        return Expression(formula, ("x", "y", "z", "t", *self.priors, STATE))

    def terms_with(self, name: str) -> list[tuple[ForwardTable, Term]]:
        """The expressions in which an unknown or the state is written, each with its equation."""
        pairs = [(each, term) for each in self.equations.values() for term in each.terms()]
        return [pair for pair in pairs if name in self.expression(pair[1].formula).names]

    def is_nonlinear(self, term: Term) -> bool:
        """Whether an expression makes the equation nonlinear in the unknowns and the state."""
        found = self.expression(term.formula)
        names = found.names & {*self.priors, STATE}
        return bool(names) and (term.is_coefficient or not found.is_affine_in(names))

    @cached_property
    def nonlinear_terms(self) -> list[tuple[str, Term]]:
        """The expressions that are not linear, each with the name of its experiment."""
        pairs = [(name, term) for name, each in self.equations.items() for term in each.terms()]
        return [pair for pair in pairs if self.is_nonlinear(pair[1])]

    def key_of_term(self, experiment: str, term: Term) -> str:
        """The full key of an expression, for messages."""
        is_own = experiment and term in self.experiments[experiment].terms()
        return f"experiments.{experiment}.{term.place}" if is_own else f"forward.{term.place}"

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether the posterior is, for known hyperparameters: linear model, Gaussian errors."""
        names = {self.likelihood_of(name).likelihood for name in self.data.sets}
        return not self.nonlinear_terms and names <= {"gaussian"}

    @property
    def is_sampled(self) -> bool:
        """Whether the posterior is found by Markov chains."""
        return self.inference.method == "mcmc" and not self.is_gaussian

    @property
    def is_transient(self) -> bool:
        """Whether the state solves an equation in time."""
        return self.forward is not None and self.forward.capacity is not None

    @property
    def is_timed(self) -> bool:
        """Whether the state or an unknown varies in time."""
        return self.is_transient or any(each.varies for each in self.priors.values())

    def varies(self, name: str | None) -> bool:
        """Whether an unknown varies in time; or the state, for "state" and None."""
        return self.priors[name].varies if name in self.priors else self.is_timed

    @cached_property
    def has_plain_model(self) -> bool:
        """Whether the only unknown is a steady field u, and the state is A⁻¹u or u itself."""
        is_field = not (self.unknowns or self.prior.has_few_values)
        is_written = self.terms_with("u") or self.terms_with(STATE)
        return is_field and not (self.is_timed or self.experiments or is_written)

    @property
    def has_plain_data(self) -> bool:
        """Whether the data are one set of values of the state, at points or on cells."""
        return not self.data.given("named", *OTHER_DATA_KEYS)

    @property
    def is_plain(self) -> bool:
        """Whether both the model and the data are plain."""
        return self.has_plain_model and self.has_plain_data

    def errors_of(self, name: str) -> ErrorsTable:
        """The table that gives the noise level of a set of data: its own, or `[noise]`."""
        own = self.data.sets[name]
        return own if own.has_level or self.likelihood_of(name).size_key else self.noise

    def likelihood_of(self, name: str | None) -> ErrorsTable:
        """The `likelihood` of a set of data with its own keys, from the set or else `[noise]`.

        A set with a noise level of its own does not take a likelihood for counts from `[noise]`,
        and a field takes none. Without a name it is that of `[noise]`.
        """
        if name is None:
            return self.noise
        own = self.data.sets[name]
        is_apart = own.kind == "field" or (own.has_level and self.noise.size_key)
        chosen = own.likelihood or ("gaussian" if is_apart else self.noise.likelihood)
        keys: dict[str, Any] = {
            key: getattr(own, key) or getattr(self.noise, key)
            for key, home in LIKELIHOOD_KEYS.items()
            if home == chosen
        }
        return ErrorsTable.model_construct(likelihood=chosen, **keys)

    def likelihood_of_new(self, kind: str) -> ErrorsTable:
        """The `likelihood_of` further sensors or rays: that of the first such data of the state."""
        alike = (k for k, x in self.data.sets.items() if (x.kind, x.of or STATE) == (kind, STATE))
        return self.likelihood_of(next(alike, None))

    @property
    def fitted(self) -> list[str]:
        """The full names of the keys whose value is "fit", such as "prior.range"."""
        tables: dict[str, TomlTable] = {self.prior_key(k): each for k, each in self.priors.items()}
        tables |= {"noise": self.noise} | {f"data.{k}": each for k, each in self.data.named.items()}
        return [f"{place}.{key}" for place, each in tables.items() for key in each.fitted]

    @property
    def fits_noise(self) -> bool:
        """Whether any noise level is to be fitted."""
        return any(each.fitted for each in (self.noise, *self.data.named.values()))

    @property
    def scale(self) -> Fittable:
        """The tau of `condition`. Several unknowns have their scales in their own priors."""
        first, *others = self.priors.values()
        return 1.0 if others else first.scale

    @property
    def is_mesh_free(self) -> bool:
        """Whether this is kriging with a Matérn prior and no walls, so the mesh only shows it."""
        has_walls = self.forward or self.mesh.holes or self.prior.boundary != "robin"
        is_kriging = self.prior.is_matern and (self.data.sensors or not self.data.is_given)
        is_allowed = self.mesh.follows_range and self.solver.name in (None, "kriging")
        return bool(self.has_plain_data and is_kriging and is_allowed and not has_walls)

    @property
    def needs_sensor_values(self) -> bool:
        """Whether the sensor file must have values."""
        return self.data.truth is None

    def record(self) -> dict[str, Any]:
        """Return the contents as plain data for summary.json, with the defaults filled in."""
        unused = {name: each.unused for name, each in self.unknowns.items()}
        found = self.model_dump(
            exclude_none=True, exclude={"prior": self.prior.unused, "unknowns": unused}
        )
        found["data"] |= found["data"].pop("named")
        if self.priors.get("u") is not self.prior:
            found["prior"] = {"trend": self.prior.trend}
        found["experiments"] = {
            k: each.model_dump(exclude_unset=True) for k, each in self.experiments.items()
        }
        if self.is_gaussian and not self.given("inference"):
            del found["inference"]
        return {key: table for key, table in found.items() if table}

    def keys_with_other_operators(self) -> list[str]:
        """Return the keys given that keep A, the prior or the data from being functions of A0."""
        return [
            *(f"forward.{key}" for key in (self.forward.given(*PDE_KEYS) if self.forward else [])),
            *(self.key_of_term(*each) for each in self.nonlinear_terms),
            *self.given("experiments", "unknowns"),
            *(
                f"prior.{key}"
                for key in self.prior.given("zones", "scalar", "time_range", *MATERN_KEYS)
            ),
            *(f"data.{key}" for key in self.data.given("region", *OTHER_DATA_KEYS)),
            *(f"data.{name}" for name in self.data.named),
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
        """Whether the sensor file must have values, which a fit and a mode need."""
        return (bool(self.fitted) or not self.is_gaussian) and super().needs_sensor_values


class StudySpec(ProblemSpec):
    """A problem file for `refine`, restricted to the model that the theory covers."""

    uses_tau_and_noise_level: ClassVar[bool] = True

    @model_validator(mode="after")
    def _is_the_model_of_the_theory(self) -> Self:
        beyond = [
            *self.keys_with_other_operators(),
            *(f"prior.{key}" for key in self.prior.given("mean", "trend")),
            *(f"noise.{key}" for key in self.noise.given(*CORRELATION_KEYS)),
            *(["forward.q by tag"] if self.forward and isinstance(self.forward.q, dict) else []),
            *(["noise.likelihood"] if self.noise.likelihood != "gaussian" else []),
            *(["inference.method"] if self.inference.method == "mcmc" else []),
            *self.given("hyperprior", "grids"),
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
