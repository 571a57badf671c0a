"""`Map`, `FlatMap`, `CombineGlobally` and `Reshuffle` with a low set-up cost.

Reason: speed. For each step, Beam inspects about thirty methods of the `DoFn`, and builds its
option parser several times. With Beam's own transforms, a small fit takes about 0.5 s longer.

Internals used: the `DoFn` hooks for type inference, and Beam's use of `dir` to find state and
timers. These steps check no input type, so use Beam's own for elements that users supply.
"""

from collections.abc import Callable, Iterable
from typing import Any, get_args, get_type_hints

import apache_beam as beam
from apache_beam.typehints.typehints import normalize


class _FunctionDoFn(beam.DoFn):
    """Calls a function on each element. Its return annotation is the output type."""

    def __init__(self, function: Callable[..., Any], returns_iterable: bool) -> None:
        super().__init__()
        self.function = function
        self.returns_iterable = returns_iterable

    def process(self, element: Any, *arguments: Any) -> Any:
        result = self.function(element, *arguments)
        return result if self.returns_iterable else [result]

    def default_label(self) -> str:
        return str(self.function.__name__)

    def default_type_hints(self) -> None:
        return None

    def infer_output_type(self, _: Any) -> Any:
        output_type = get_type_hints(self.function)["return"]
        if self.returns_iterable:
            output_type = get_args(output_type)[0]
        return normalize(output_type)

    def __dir__(self) -> list[str]:
        # Beam inspects every attribute that `dir` lists for state and timers, and there are none.
        return []


def Map(function: Callable[..., Any], *arguments: Any) -> beam.ParDo:
    """Return the equivalent of `beam.Map`. `arguments` may include side inputs."""
    return beam.ParDo(_FunctionDoFn(function, returns_iterable=False), *arguments)


def FlatMap(function: Callable[..., Iterable[Any]], *arguments: Any) -> beam.ParDo:
    """Return the equivalent of `beam.FlatMap`. `arguments` may include side inputs."""
    return beam.ParDo(_FunctionDoFn(function, returns_iterable=True), *arguments)


class CombineGlobally(beam.PTransform):
    """Combines the elements of each nonempty window into one result.

    Args:
        combine_fn: A `CombineFn`, or a function of an iterable.
        even_if_empty: For a batch without windows, output the `CombineFn`'s result for no elements
            if the input is empty.
    """

    def __init__(self, combine_fn: Any, even_if_empty: bool = False) -> None:
        super().__init__()
        self.combine_fn = combine_fn
        self.even_if_empty = even_if_empty

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        results = elements | Map(_add_key) | beam.CombinePerKey(self.combine_fn) | Map(_drop_key)
        if not self.even_if_empty:
            return results
        get_result = Map(_get_result_or_default, beam.pvalue.AsList(results), self.combine_fn)
        return elements.pipeline | beam.Impulse() | get_result


class Reshuffle(beam.PTransform):
    """Distributes (key, value) pairs over the workers by key, and outputs the values.

    Unlike `beam.Reshuffle`, it moves each timestamp to the end of its window.
    """

    def expand(self, pairs: beam.PCollection) -> beam.PCollection:
        return pairs | beam.GroupByKey() | FlatMap(_get_values)


def _add_key(element: Any) -> tuple[int, Any]:
    return 0, element


def _drop_key(pair: tuple[int, Any]) -> Any:
    return pair[1]


def _get_values(group: tuple[Any, Iterable[Any]]) -> Iterable[Any]:
    return group[1]


def _get_result_or_default(_: bytes, results: list[Any], combine_fn: beam.CombineFn) -> Any:
    return results[0] if results else combine_fn.apply([])
