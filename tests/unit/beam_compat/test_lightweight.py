"""The lightweight transforms, against Beam's own."""

from collections.abc import Iterator

import apache_beam as beam
import pytest
from apache_beam.transforms import userstate

from beam_epca.beam_compat import lightweight
from tests.support.reading import collect_elements

NUMBERS = [1, 2, 3, 11, 12, 35]
WINDOW_FNS = {
    "global": beam.window.GlobalWindows(),
    "fixed": beam.window.FixedWindows(10),
    "sliding": beam.window.SlidingWindows(20, 10),
}


def format_number(number: int, prefix: str, total: int) -> tuple[str, int]:
    return f"{prefix}{number}", total


def repeat_number(number: int, numbers: list[int]) -> Iterator[float]:
    """Yield `number` once for each smaller element of `numbers`."""
    for other_number in numbers:
        if other_number < number:
            yield float(number)


def add_metadata(element, name, window=beam.DoFn.WindowParam, timestamp=beam.DoFn.TimestampParam):
    return name, (element, str(window), timestamp.micros)


def assert_equivalent(build_actual, build_expected, numbers, window_fn):
    """Assert that two transforms of `numbers` have equal elements, windows and timestamps.

    Args:
        build_actual: A function from the input PCollection to the output under test.
        build_expected: The same, with Beam's own transforms.
        numbers: The input. Each number is also its timestamp.
        window_fn: The windowing of the input.

    Returns:
        The sorted output elements.
    """

    def build_outputs(pipeline):
        elements = (
            pipeline
            | beam.Create(numbers)
            | beam.Map(lambda number: beam.window.TimestampedValue(number, number))
            | beam.WindowInto(window_fn).with_output_types(int)
        )
        actual = elements | "Actual" >> beam.ptransform_fn(build_actual)()
        expected = elements | "Expected" >> beam.ptransform_fn(build_expected)()
        assert actual.windowing == expected.windowing
        return (
            actual | "TagActual" >> beam.Map(add_metadata, "actual"),
            expected | "TagExpected" >> beam.Map(add_metadata, "expected"),
        ) | beam.Flatten()

    outputs = collect_elements(build_outputs, direct_num_workers=1)
    actual = sorted(output for name, output in outputs if name == "actual")
    expected = sorted(output for name, output in outputs if name == "expected")
    assert actual == expected
    return [element for element, _, _ in actual]


@pytest.mark.parametrize(("numbers", "windowing"), [(NUMBERS, "fixed"), ([], "global")])
def test_map_matches_beam_with_side_input(numbers, windowing):
    def create_builder(map_transform):
        def build(elements):
            totals = elements | beam.CombineGlobally(sum).without_defaults()
            return elements | map_transform(format_number, "n", beam.pvalue.AsSingleton(totals))

        return build

    builders = create_builder(lightweight.Map), create_builder(beam.Map)
    outputs = assert_equivalent(*builders, numbers, WINDOW_FNS[windowing])
    assert len(outputs) == len(numbers)


@pytest.mark.parametrize(
    ("numbers", "windowing", "expected_count"),
    [(NUMBERS, "global", 15), (NUMBERS, "fixed", 4), ([], "global", 0)],
)
def test_flat_map_matches_beam_with_side_input(numbers, windowing, expected_count):
    outputs = assert_equivalent(
        lambda elements: (
            elements | lightweight.FlatMap(repeat_number, beam.pvalue.AsList(elements))
        ),
        lambda elements: elements | beam.FlatMap(repeat_number, beam.pvalue.AsList(elements)),
        numbers,
        WINDOW_FNS[windowing],
    )
    assert len(outputs) == expected_count


@pytest.mark.parametrize(
    ("transform_name", "function", "arguments", "expected_type"),
    [
        ("Map", format_number, ("n", 0), beam.typehints.Tuple[str, int]),
        ("FlatMap", repeat_number, ([0],), float),
    ],
)
def test_output_type_matches_beam(transform_name, function, arguments, expected_type):
    elements = beam.Pipeline(runner="FnApiRunner", argv=[]) | beam.Create(NUMBERS)
    actual = elements | getattr(lightweight, transform_name)(function, *arguments)
    expected = elements | getattr(beam, transform_name)(function, *arguments)
    assert actual.element_type == expected.element_type == expected_type


def test_default_label_names_the_function():
    assert "format_number" in lightweight.Map(format_number).label


def test_beam_inspects_no_method_for_state_or_timers(monkeypatch):
    inspected_names = []
    get_function_arguments = beam.transforms.core.get_function_arguments

    def record_inspection(instance, name):
        inspected_names.append(name)
        return get_function_arguments(instance, name)

    lightweight_fn = lightweight.Map(format_number).dofn
    beam_fn = beam.Map(format_number).dofn
    monkeypatch.setattr(beam.transforms.core, "get_function_arguments", record_inspection)
    assert not userstate.is_stateful_dofn(lightweight_fn)
    assert inspected_names == []
    assert not userstate.is_stateful_dofn(beam_fn)
    assert inspected_names != []


@pytest.mark.parametrize(
    ("numbers", "windowing", "expected"),
    [
        (NUMBERS, "global", [64]),
        (NUMBERS, "fixed", [6, 23, 35]),
        (NUMBERS, "sliding", [6, 23, 29, 35, 35]),
        ([], "global", []),
    ],
)
def test_combine_globally_matches_beam_without_defaults(numbers, windowing, expected):
    actual = assert_equivalent(
        lambda elements: elements | lightweight.CombineGlobally(sum),
        lambda elements: elements | beam.CombineGlobally(sum).without_defaults(),
        numbers,
        WINDOW_FNS[windowing],
    )
    assert actual == expected


@pytest.mark.parametrize("numbers", [NUMBERS, []])
def test_combine_globally_even_if_empty_matches_beam_with_defaults(numbers):
    combine_fn = beam.combiners.CountCombineFn()
    actual = assert_equivalent(
        lambda elements: elements | lightweight.CombineGlobally(combine_fn, even_if_empty=True),
        lambda elements: elements | beam.CombineGlobally(combine_fn),
        numbers,
        WINDOW_FNS["global"],
    )
    assert actual == [len(numbers)]


@pytest.mark.parametrize(("numbers", "windowing"), [(NUMBERS, "fixed"), ([], "global")])
def test_reshuffle_preserves_values_and_windows(numbers, windowing):
    # `GroupByKey` moves each timestamp to the end of its window, and Beam's `Reshuffle` does not.
    def reset_timestamp(number):
        return beam.window.TimestampedValue(number, number)

    actual = assert_equivalent(
        lambda elements: (
            elements
            | beam.WithKeys(lambda number: number % 2)
            | lightweight.Reshuffle()
            | beam.Map(reset_timestamp)
        ),
        lambda elements: elements | beam.Reshuffle(),
        numbers,
        WINDOW_FNS[windowing],
    )
    assert actual == numbers
