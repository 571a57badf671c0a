"""The settings of `evaluate`, and the trials that they define."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from beam_epca.errors import InputError, Setting
from beam_epca.field_groups import EvaluationFields
from beam_epca.method_settings import (
    INVERTIBLE_METHODS,
    METHODS,
    MethodSettings,
    get_non_default_fields,
)
from beam_epca.settings import WEIGHTINGS, FitSettings
from beam_epca.validation import check_choice, check_integer, create_value_error

# Every evaluation of labeled rows includes the methods that the E-PCA paper compares.
PAPER_METHODS = ("pca", "block")


class Trial(NamedTuple):
    """One reduction to fit and evaluate.

    Attributes:
        method: The method and its parameters.
        settings: The settings of the fit.
        sweep: The field of `settings` that a sweep varies, or None outside a sweep. In a
            cross product of weightings and component counts, it is "components".
    """

    method: MethodSettings
    settings: FitSettings
    sweep: str | None = None


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(EvaluationFields):
    """The validated fields of `EvaluationFields`.

    Raises:
        InputError: If a value is invalid.
    """

    def __post_init__(self) -> None:
        for name in ("methods", "sweep_weighting"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, [getattr(self, name)])
        for method in self.methods:
            check_choice("methods", method, tuple(METHODS))
        for name in ("sweep_entropy", "sweep_variance", "sweep_weighting", "sweep_components"):
            values = getattr(self, name)
            if isinstance(values, str) or not isinstance(values, Collection):
                raise create_value_error(name, "a list", values)
        for weighting in self.sweep_weighting:
            check_choice("sweep_weighting", weighting, WEIGHTINGS)
        for component_count in self.sweep_components:
            check_integer("sweep_components", component_count, 1)
        check_integer("neighbours", self.neighbours, 1)
        check_integer("max_rows", self.max_rows, 10)

    def list_trials(
        self, parameters: MethodSettings, fit_settings: FitSettings, has_labels: bool = True
    ) -> list[Trial]:
        """Return one trial per method, starting with PCA, and then the trials of the sweeps.

        The first is omitted if the sweep of weightings and component counts includes it, or if
        only `sweep_components` sets a number of components.

        Args:
            parameters: The parameters of all methods. Each method takes those that it uses.
            fit_settings: The settings of all fits. Each method takes those that it uses.
            has_labels: Whether the task is classification instead of recommendation.

        Raises:
            InputError: If a setting applies to none of the methods or not to the task, or a sweep
                value is invalid.
        """
        if not has_labels:
            self._check_recommendation_settings(fit_settings)
        default_names = PAPER_METHODS if has_labels else ("pca",)
        method_names = dict.fromkeys([*default_names, *self.methods])
        methods = {name: parameters.restrict_to(name) for name in method_names}
        _check_parameters_used(parameters, list(methods.values()))
        pca = methods["pca"]
        grid_trials = list(self._generate_grid_trials(pca, fit_settings))
        has_component_target = fit_settings.components or fit_settings.variance
        is_replaced = len(self.sweep_components) > 0 and not has_component_target
        if is_replaced or any(trial.settings == fit_settings for trial in grid_trials):
            del methods["pca"]

        trials = [Trial(method, method.reset_unused(fit_settings)) for method in methods.values()]
        for min_entropy in self.sweep_entropy:
            swept_settings = replace(
                fit_settings, min_entropy=min_entropy, entropy_share=None, max_columns=None
            )
            trials.append(Trial(pca, swept_settings, "min_entropy"))
        for variance in self.sweep_variance:
            swept_settings = replace(fit_settings, variance=variance, components=None)
            trials.append(Trial(pca, swept_settings, "variance"))
        return list(dict.fromkeys(trials + grid_trials))

    def _generate_grid_trials(self, pca: MethodSettings, settings: FitSettings) -> Iterator[Trial]:
        """Yield the cross product of `sweep_weighting` and `sweep_components`."""
        for weighting in list(self.sweep_weighting) or [settings.weighting]:
            weighted_settings = replace(settings, weighting=weighting)
            for component_count in self.sweep_components:
                swept_settings = replace(
                    weighted_settings, variance=None, components=int(component_count)
                )
                yield Trial(pca, swept_settings, "components")
            if len(self.sweep_weighting) and not len(self.sweep_components):
                yield Trial(pca, weighted_settings, "weighting")

    def _check_recommendation_settings(self, fit_settings: FitSettings) -> None:
        for method in self.methods:
            if method not in INVERTIBLE_METHODS:
                raise InputError(
                    "the rows have no labels, so evaluate compares recommendations, which the "
                    f"method {method!r} cannot make; remove it from ",
                    Setting("methods"),
                    ", or provide labels",
                )
        is_set = {
            "neighbours": self.neighbours != EvaluationFields.neighbours,
            "whiten": fit_settings.whiten,
        }
        unused_names = [name for name in is_set if is_set[name]]
        if unused_names:
            raise InputError(
                Setting(unused_names[0]),
                " has no effect on recommendations, which evaluate compares because the rows have "
                "no labels; remove it, or provide labels",
            )


def _check_parameters_used(parameters: MethodSettings, methods: list[MethodSettings]) -> None:
    # The seed also determines the train/test split, so it is always used.
    unused_names = get_non_default_fields(parameters) - {"seed"}
    for method in methods:
        unused_names -= method.parameters.keys()
    if unused_names:
        raise InputError(
            Setting(min(unused_names)),
            " applies to none of the methods; remove it, or add a method that uses it to ",
            Setting("methods"),
        )
