"""An inverse problem: models, measurements and priors, kept apart and combined into Maps."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
from mpi4py import MPI

from fem_inverse.ensemble import Ensemble
from fem_inverse.maps import Exponential, Sum, select
from fem_inverse.runtime.arguments import real_array
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Action, Array, Mask, Space

from . import fingerprint
from .accuracy import Purpose
from .assembly import Observed, assemble, check_shared, declared_noise, named_blocks
from .grids import grid_doubts, grids_of, models_for, refined_grids
from .identity import check_same_on_all_ranks, digest, same
from .measurements import Measurements
from .model import Model
from .noise.noise import NegativeLogLikelihood, Noise
from .objective import Objective, Point
from .observations import Observation
from .priors.law import Law
from .priors.prior import Penalties, Prior
from .unknowns import Named, check_names, merge

T = TypeVar("T")
ByExperiment: TypeAlias = T | Sequence[T] | Mapping[str, T | Sequence[T]]
"""One item or several, or these for each named experiment."""

NEGLIGIBLE_GAIN = 2e-3
"""A log-likelihood rises by this much at 0.06 standard deviations from its optimum."""
READING_ROUNDING = 1e-13
"""The relative error that rounding leaves in the readings of a well-conditioned model."""


class Problem(Objective):
    """Minimise misfit plus costs plus penalties, within the bounds. Immutable. Collective.

    Methods work on flat vectors `x`, which hold logarithms where `log=True`. `pack` and `unpack`
    convert.

    Args:
        model: One model, or one for each named experiment. Unknowns that have one name are shared.
        data: Measurements, a list of them, or these for each experiment.
        prior: A prior or penalty for some unknowns, by name.
        cost: Observations, given like `data`, whose readings are added to the cost as they are.
        ensemble: Shares the experiments out between its groups.
        discrete_truth: Declares that the model on its mesh and time steps is the truth, as a
            published benchmark may. Intervals are then not widened for its discretisation error.

    Attributes:
        parameters: The unknowns by name.
        space: The Space of `x`.
        initial: The `x` that holds the starting values.
        data: The measurements, by the name of their block of readings.
        noise: The noise of each of those blocks, attached to its measured values.
        observations: What each block of readings or costs reads.
        experiments: For each of those blocks, the name of its model in `models`. A problem with
            one model has it under the name "".
        comm, everyone: The ranks of this group, and those of all groups of the ensemble.
        natural: The Map from `x` to the unknowns on their natural scale.
        forward: The Map from `x` to the predicted readings.
        likelihood: The Map from `x` to the negative log-likelihood, plus the costs.
        penalty: The Map from `x` to the sum of the penalties.
        chooses_steps: Whether a model chooses its time steps. It does so once, for the starting
            values, so the problem is a smooth function of `x`. `refined` gives it other steps.
        origin: The problem that this one was refined from; otherwise itself.
    """

    def __init__(
        self,
        model: Model | Mapping[str, Model],
        data: ByExperiment[Measurements] | None = None,
        *,
        prior: Mapping[str, Prior] | None = None,
        cost: ByExperiment[Observation] | None = None,
        ensemble: Ensemble | None = None,
        discrete_truth: bool = False,
        _fixed: Mapping[str, Array] | None = None,
        _fitted: Mapping[str, Array] | None = None,
        _data_checked: bool = False,
    ) -> None:
        several = isinstance(model, Mapping)
        self.models: dict[str, Model] = dict(model) if isinstance(model, Mapping) else {"": model}
        for given in (given for given in self.models.values() if not isinstance(given, Model)):
            raise TypeError(f"Expected a model, got {given!r}. One's own must subclass Model.")
        if several and isinstance(data, Measurements):
            data = data.by_experiment()
        self._arguments: dict[str, Any] = {"model": model, "data": data, "prior": prior}
        self._arguments |= {"cost": cost, "ensemble": ensemble}
        self._arguments |= {"_fixed": _fixed, "_fitted": _fitted}
        self._arguments["discrete_truth"] = self.discrete_truth = discrete_truth
        self.ensemble, self._fixed = ensemble, dict(_fixed or {})
        self.data, measured = named_blocks(data, "data", Measurements, self.models, several)
        costs, costed = named_blocks(cost, "cost", Observation, self.models, several)
        self.experiments = measured | costed
        for name in self.models.keys() - self.experiments.values():
            where = f"The experiment {name!r}" if several else "The problem"
            raise ValueError(f"{where} has neither measurements nor a cost. Give data= or cost=.")
        self.comm = next(iter(self.models.values())).comm
        self._declared_noise = {name: declared_noise(name, d) for name, d in self.data.items()}
        owners: list[Any] = [*self.models.values(), *self._declared_noise.values()]
        declared = merge([owner.parameters for owner in owners], self.comm)
        self.parameters = {name: p for name, p in declared.items() if name not in self._fixed}
        for name in self.parameters.keys() & self.experiments.keys():
            raise ValueError(f"{name!r} names both an unknown and some readings. Rename one.")
        self.space = Space(self.comm, {name: p.block for name, p in self.parameters.items()})
        self.natural = Exponential(self.space, [n for n, p in self.parameters.items() if p.log])
        self.initial = self.pack()
        self.prior = self._checked(prior or {})
        self.everyone = self.comm if ensemble is None else self._admit(ensemble).everyone
        self.observations = {name: d.observation for name, d in self.data.items()} | costs
        if not _data_checked:
            check_same_on_all_ranks(self.everyone, lambda: fingerprint.of_declarations(self))
        self.origin: Problem = self
        self.chooses_steps = any(given.chooses_steps for given in self.models.values())
        if self.chooses_steps:
            self.models = models_for(self, self.initial, "start")
            self._arguments["model"] = self.models if several else self.models[""]
        self.noise, self.forward, self.likelihood = assemble(
            self, self._declared_noise, self._fixed
        )
        if not _data_checked:
            check_same_on_all_ranks(self.everyone, lambda: fingerprint.of_data(self))
        check_same_on_all_ranks(self.everyone, lambda: fingerprint.of_priors(self))
        self.penalty = Penalties(self.space, self.prior)
        self.recycles_curvature = all(m.recycles_curvature for m in self.models.values())
        # Unless the cost is χ²/2, it has an additive constant that hides its typical size.
        if not all(noise.gaussian and noise.unitless for noise in self._declared_noise.values()):
            self.cost_scale = sum(noise.count for noise in self.noise.values()) / 2
        super().__init__(Sum([self.likelihood, self.penalty]), self.prior)

    def _checked(self, prior: Mapping[str, Prior]) -> dict[str, Prior]:
        if not isinstance(prior, Mapping) or not all(isinstance(p, Prior) for p in prior.values()):
            raise TypeError('Give priors by name, as in prior={"m": Matern(M, std=1, length=0.3)}.')
        check_names(prior, self.parameters)
        for name, penalty in prior.items():
            penalty.check(name, self.parameters[name])
        return dict(prior)

    def _admit(self, ensemble: Ensemble) -> Ensemble:
        """Refuse an ensemble whose groups hold different entries of `x`, as they exchange them."""
        blocks = self.space.blocks.items()
        orders = [(n, b.size, b.labels and int(b.labels() @ np.arange(b.size))) for n, b in blocks]
        ensemble.check(self.comm, orders)
        return ensemble

    def tasks(self, ensemble: Ensemble | None) -> Ensemble:
        """The ensemble for independent tasks on this problem: the given one, or a single group."""
        if ensemble is None:
            return Ensemble(self.everyone, 1)
        if self.ensemble is not None:
            raise ValueError(
                "The problem already shares its experiments out. Give the ensemble either to the "
                "Problem or to this method."
            )
        check_same_on_all_ranks(self._admit(ensemble).everyone, lambda: self.fingerprint)
        return ensemble

    def once(self, work: Callable[[], T]) -> T:
        """Have one group do what all would otherwise repeat, such as writing a file."""
        return work() if self.ensemble is None else self.ensemble.map(lambda _: work(), [0])[0]

    def digest(self, x: Array) -> float:
        """A number that tells vectors apart, whatever the number of ranks. Collective."""
        return float(np.sum(self.space.pair(x, self.space.normal(0))))

    @property
    def fingerprint(self) -> dict[str, Any]:
        """What tells this problem from others as it is now, on any number of ranks. Collective."""
        found = fingerprint.of_declarations(self) | fingerprint.of_data(self)
        return found | fingerprint.of_priors(self) | fingerprint.of_models(self)

    def observations_of(self, experiment: str) -> dict[str, Observation]:
        """What is read of one experiment's model, by the name of the block of readings or costs."""
        return {n: o for n, o in self.observations.items() if self.experiments[n] == experiment}

    def reading(self, *observations: Observation, experiment: str = "") -> "Problem":
        """A view for a model's `doubts_at`, which asks the problem what is read of that model."""
        view = copy.copy(self)
        view.observations = {str(number): each for number, each in enumerate(observations)}
        view.experiments, view.data = dict.fromkeys(view.observations, experiment), {}
        return view

    def replace(self, **changes: Any) -> "Problem":
        """The problem with another `model`, `data`, `prior`, `cost` or any other argument."""
        unchanged = changes.keys() <= {"prior"}  # comparing many readings between ranks takes time
        if "model" in changes and "_fixed" not in changes:
            changes["_fitted"] = None
        return Problem(**self._arguments | changes, _data_checked=unchanged)

    def with_readings(self, readings: Array) -> "Problem":
        """The problem with other measured values, laid out as `forward` gives them."""
        parts = self.forward.codomain.split(readings)
        kept = {name: np.where(n.present, parts[name], np.nan) for name, n in self.noise.items()}
        return self.with_measurements({n: self.data[n].with_values(v) for n, v in kept.items()})

    def with_measurements(self, changes: Mapping[str, Measurements]) -> "Problem":
        """The problem with some of its `data` replaced, by the names of their blocks."""
        data: dict[str, list[Measurements]] = {}
        for name, measurements in (self.data | dict(changes)).items():
            label = re.sub(r"#\d+$", "", name)  # `named_blocks` numbers the members of a list so
            data.setdefault(label, []).append(measurements)
        return self.replace(data=data)

    def fix(self, /, **values: Any) -> "Problem":
        """The problem with known values for some unknowns, whose priors are dropped."""
        check_names(values, self.parameters)
        fixed = {name: self.parameters[name].flatten(value) for name, value in values.items()}
        models = {
            experiment: model.fix(**{n: v for n, v in fixed.items() if n in model.parameters})
            for experiment, model in self.models.items()
        }
        prior = {name: penalty for name, penalty in self.prior.items() if name not in fixed}
        return self.replace(model=models.get("", models), prior=prior, _fixed=self._fixed | fixed)

    def time_grids(self) -> dict[str, list[Array]]:
        """For each experiment, the grid of each stage whose time steps the library has chosen."""
        return grids_of(self, self.models)

    @property
    def step_count(self) -> int:
        """How many time steps the library has chosen, in all experiments together."""
        return sum(len(grid) - 1 for grids in self.time_grids().values() for grid in grids)

    def on_grids(self, x: Array, grids: Mapping[str, Sequence[Array]]) -> "Problem":
        """The problem on these time grids, which are taken to be accurate at `x`."""
        models = models_for(self, x, "optimum", grids)
        changes: dict[str, Any] = {"model": models.get("", models)}
        changes["_fitted"] = self.space.split(np.array(x))
        problem = Problem(**self._arguments | changes, _data_checked=True)
        problem.origin = self.origin
        return problem

    def refined(self, x: Array, purpose: Purpose = "optimum") -> "Problem":
        """The problem with as many more time steps as put their error well below the noise at `x`.

        Args:
            purpose: For the library's solvers, which need less on their way; see `Accuracy`.
        """
        if not self.chooses_steps:
            return self
        return self.on_grids(x, refined_grids(self, x, purpose))

    @property
    def fitted_at(self) -> Array | None:
        """The `x` for which the time steps were last refined, or None if they never were."""
        fitted = self._arguments["_fitted"]
        if fitted is None or not fitted.keys() >= self.parameters.keys():
            return None
        return self.space.join({name: fitted[name] for name in self.parameters})

    def observe(self, observation: Observation, experiment: str | Model | None = None) -> Observed:
        """The Map from `x` to the readings of any observation, such as a prediction.

        Args:
            experiment: The name of one, or another model whose unknowns are among the problem's.
        """
        if isinstance(observation, Observed):  # as when `predict` is given what `profile` takes
            return self.observe(observation.observation, observation.experiment)
        model = self.model(experiment)
        check_shared(model, self.parameters)
        readings = model.observe({"readings": observation})
        unknowns = select(self.space, model.parameters) @ self.natural
        return Observed(readings, unknowns, observation, experiment, model.angles(observation))

    def model(self, experiment: str | Model | None = None) -> Model:
        """The model of one experiment; there is no need to name the only one.

        A Model stands for an experiment outside the problem, and is returned as it is.
        """
        if isinstance(experiment, Model):
            return experiment
        if experiment is None and len(self.models) == 1:
            return next(iter(self.models.values()))
        if experiment not in self.models:
            raise ValueError(f"Choose an experiment from {list(self.models)}.")
        return self.models[experiment]

    def pack(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> Array:
        """The `x` with these natural values; other unknowns keep their starting values."""
        values = dict(values or {}) | more
        check_names(values, self.parameters)
        parts = {}
        for name, parameter in self.parameters.items():
            entries = parameter.flatten(values[name]) if name in values else parameter.initial
            with np.errstate(all="ignore"):
                parts[name] = np.log(entries) if parameter.log else entries
            if self.comm.allreduce(not np.isfinite(parts[name]).all()):
                raise ValueError(f"The value of {name!r} must be finite, and positive if log=True.")
        return self.space.join(parts)

    def direction(self, **parts: Any) -> Array:
        """A change of `x` from the changes of some unknowns, or of their logarithms."""
        check_names(parts, self.parameters)
        return self.space.join({n: self.parameters[n].flatten(v) for n, v in parts.items()})

    def entries(self, x: Array) -> dict[str, Array]:
        """This rank's entries of each unknown, on the natural scale."""
        parts = self.space.split(self.natural.at(x).value)
        for name, parameter in self.parameters.items():
            block, variable = parameter.block, x[self.space.slices[name]]
            # exp(log(bound)) may round to just outside the bound.
            parts[name] = np.where(variable == block.lower, parameter.limits[0], parts[name])
            parts[name] = np.where(variable == block.upper, parameter.limits[1], parts[name])
        return parts

    def unpack(self, x: Array) -> Named:
        """The unknowns on their natural scale, as numbers, arrays and new Functions."""
        return Named({n: self.parameters[n].wrap(v, n) for n, v in self.entries(x).items()})

    def named(self, vector: Array) -> Named:
        """The same for a vector that needs no transform, such as means or standard deviations."""
        parts = self.space.split(vector).items()
        return Named({name: self.parameters[name].wrap(part, name) for name, part in parts})

    def vector(self, x: Array | Mapping[str, Any] | None) -> Array:
        """A copy of `x` itself, the `x` of named values, or by default the start."""
        x = self._flat(x)
        parts = self.space.split(x / self.space.scales).items()
        describe = lambda: {n: digest(part, self.distribution(n).space) for n, part in parts}
        check_same_on_all_ranks(self.everyone, lambda: {"the values of the unknowns": describe()})
        return x

    def _flat(self, x: Array | Mapping[str, Any] | None) -> Array:
        """The same, without comparing it between the ranks."""
        if x is None or isinstance(x, Mapping):
            return self.pack(x)
        if self.comm.allreduce(np.shape(x) != (self.space.size,)):
            raise ValueError(
                f"x has shape {np.shape(x)}, not ({self.space.size},). Use problem.pack."
            )
        return real_array(x, "x")

    def at(self, x: Array | Mapping[str, Any] | None = None) -> Point:
        """The cost at `x`, or at named values, ready to give its derivatives."""
        # Methods come here at every iterate. Their starts have been compared between the ranks.
        return super().at(self.vector(x) if isinstance(x, Mapping) else self._flat(x))

    @property
    def has_smooth_noise(self) -> bool:
        """False if some noise has kinks, so that only the Fisher matrix describes the spread."""
        return all(noise.smooth for noise in self.noise.values())

    def with_duals(self) -> Self:
        """As for any objective, and each noise with kinks keeps a dual variable too."""
        twin = super().with_duals()
        if self.has_duals or self.has_smooth_noise:
            return twin
        twin = copy.copy(twin)
        twin.has_duals, twin.noise = True, {n: noise.with_dual() for n, noise in self.noise.items()}
        twin.cost = twin.cost.substitute(
            lambda f: f.with_noise(twin.noise) if isinstance(f, NegativeLogLikelihood) else f
        )
        return twin

    def advance_duals(self, x: Array, fraction: float) -> None:
        super().advance_duals(x, fraction)
        for noise in self.noise.values() if self.has_duals else ():
            noise.advance(fraction)

    @property
    def preconditioning_priors(self) -> Mapping[str, Prior]:
        own = "" in self.models and type(self.models[""]).preconditioner is not Model.preconditioner
        return {} if own else self.prior

    def preconditioner(
        self, x: Array, diagonals: Mapping[str, Array], free: Mask | None = None
    ) -> Action:
        """An approximate inverse of the Hessian: the model's own, or else that of the priors."""
        own = self.models[""].preconditioner(self, x, free) if "" in self.models else None
        return own or super().preconditioner(x, diagonals, free)

    @property
    def rounding(self) -> float:
        known = [n for n in self.noise.values() if n.gaussian and not n.unknown_names]
        return sum(noise.chi2((1 + READING_ROUNDING) * noise.values) for noise in known) / 2

    def is_negligible_at_a_kink(self, gain: float, cost: float) -> bool:
        # The cost must be a log-likelihood. If the misfit is below the noise, that sets the scale.
        count = sum(noise.count for noise in self.noise.values())
        if len(self.noise) < len(self.observations) or not count:
            return False
        small = gain <= NEGLIGIBLE_GAIN * min(1.0, 2 * (self.cost_scale or abs(cost)) / count)
        return small and any(model.has_small_kinks for model in self.models.values())

    def doubts_at(self, x: Array) -> tuple[Doubt, ...]:
        """What the models and priors say against a result at `x`, such as a surrogate's error."""
        models = self.models.items()
        doubts = [doubt for name, model in models for doubt in model.doubts_at(self, name, x)]
        for name, prior in self.prior.items():
            doubts += prior.doubts_at(name, x[self.space.slices[name]])
        return (*doubts, *grid_doubts(self, x))

    @property
    def exact(self) -> "Problem":
        """The problem with the full models in the place of any surrogates; else itself."""
        return self._with_each(lambda model: model.exact)

    def richer(self, degrees: int = 1, halvings: int = 0) -> "Problem":
        """The problem on richer models, with the same `x`; see `Model.richer`."""
        return self._with_each(lambda model: model.exact.richer(degrees, halvings))

    def cheaper(self) -> "Problem":
        """The problem on cheaper models, with the same `x`; see `Model.cheaper`."""
        return self._with_each(lambda model: model.cheaper())

    def simulated(self) -> set[str]:
        """The blocks of readings that `simulate` made with this problem's own discretisation."""
        found = set()
        for name, data in self.data.items():
            if self.everyone.allreduce(data.simulated_on is not None, MPI.LAND):
                own = self.models[self.experiments[name]].exact.discretization()
                if self.everyone.allreduce(same(own, data.simulated_on), MPI.LAND):
                    found.add(name)
        return found

    def _with_each(self, change: Callable[[Model], Model]) -> "Problem":
        """The problem with each model changed, or itself if none is."""
        models = {experiment: change(model) for experiment, model in self.models.items()}
        if all(models[name] is model for name, model in self.models.items()):
            return self
        return self.replace(model=models.get("", models))

    def distribution(self, name: str) -> Law:
        """What the prior and the bounds say of one unknown: its support, density and samples."""
        block = self.space.part(name)
        return Law(block, self.parameters[name], self.prior.get(name))

    @property
    def noise_unknowns(self) -> list[str]:
        """The names of the unknowns that belong to the noise, such as an estimated σ."""
        return [n for n in self.parameters if any(n in g.parameters for g in self.noise.values())]

    @property
    def degrees_of_freedom(self) -> int:
        """The number of readings, less that of the models' unknowns that have no prior."""
        fitted = {n for model in self.models.values() for n in model.parameters} - self.prior.keys()
        spent = sum(self.space.blocks[name].dimension for name in fitted)
        return sum(noise.count for noise in self.noise.values()) - spent

    def noise_at(self, x: Array) -> dict[str, Noise]:
        """The noise of each set of measurements, with its own unknowns fixed as they are in `x`."""
        entries = self.entries(x)
        return {name: noise.fix(entries) for name, noise in self.noise.items()}

    def noise_levels(self, x: Array) -> dict[str, float]:
        """For each set of measurements its estimated σ, or 1 if σ is given."""
        values, declared = self.entries(x) | self._fixed, self._declared_noise.items()
        return {name: values[noise.level][0] if noise.level else 1.0 for name, noise in declared}

    def predictions(self, point: Point) -> dict[str, Array]:
        """The predicted readings at a point of this problem, without solving again."""
        return point.linearization.labelled()
