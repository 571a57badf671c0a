"""An error names a setting as its caller typed it: as a flag, or as a Python keyword."""

import re
from dataclasses import dataclass, field

import pytest

from beam_epca import FitBlockPCA, FitEPCA, FitKernelPCA, InputError, ReadRows, SelectColumns
from tests.support.reading import collect_elements
from tests.support.reference import generate_visits, write_lines, write_visits

pytestmark = pytest.mark.usefixtures("single_worker")


@dataclass
class Mistake:
    """One invalid call, on the command line and in Python.

    Attributes:
        command_line: The command, the input file and the flags.
        create_fit: Returns the equivalent transform of the rows.
        flag_text: A fragment of the command's message.
        keyword_text: The same fragment of the Python message.
        read_settings: The equivalent keywords of `ReadRows`.
        is_raised_in_job: Whether a worker raises the error, instead of a constructor.
    """

    command_line: str
    create_fit: object
    flag_text: str
    keyword_text: str
    read_settings: dict = field(default_factory=dict)
    is_raised_in_job: bool = False


MISTAKES = [
    Mistake(
        "fit visits.txt --min-count=0",
        lambda: FitEPCA(min_count=0),
        "--min-count must be",
        "min_count must be",
    ),
    Mistake(
        "fit visits.txt --min-entropy=0 --max-columns=2",
        lambda: FitEPCA(min_entropy=0, max_columns=2),
        "--min-entropy and --max-columns",
        "min_entropy and max_columns",
    ),
    Mistake(
        "fit visits.txt --method=kernel --degree=2",
        lambda: FitKernelPCA(degree=2),
        "--degree does not apply to --kernel rbf",
        "degree does not apply to kernel='rbf'",
    ),
    Mistake(
        "fit visits.txt --encoding=klingon",
        FitEPCA,
        "--encoding klingon",
        "encoding='klingon'",
        read_settings={"encoding": "klingon"},
    ),
    Mistake(
        "fit table.csv --id-column=x",
        FitEPCA,
        "--id-column x",
        "id_column='x'",
        read_settings={"id_column": "x"},
    ),
    Mistake(
        "fit visits.txt --min-entropy=1",
        lambda: FitEPCA(min_entropy=1),
        "lower --min-entropy",
        "lower min_entropy",
        is_raised_in_job=True,
    ),
    Mistake(
        "fit visits.txt --min-count=500",
        lambda: FitEPCA(min_count=500),
        "lower --min-count",
        "lower min_count",
        is_raised_in_job=True,
    ),
    Mistake(
        "fit invalid.txt",
        FitEPCA,
        "--max-rejected",
        "max_rejected",
        is_raised_in_job=True,
    ),
    Mistake(
        "fit visits.txt --method=block --blocks=500",
        lambda: FitBlockPCA(blocks=500),
        "lower --blocks",
        "lower blocks",
        is_raised_in_job=True,
    ),
    Mistake(
        "select visits.txt --method=variance --min-variance=0.9",
        lambda: SelectColumns("variance", min_variance=0.9),
        "lower --min-variance",
        "lower min_variance",
        is_raised_in_job=True,
    ),
]


@pytest.fixture(autouse=True)
def _input_files(tmp_path):
    rows = generate_visits(0)
    write_visits(tmp_path / "visits.txt", rows)
    write_visits(tmp_path / "invalid.txt", rows + [["s1", "\0"]] * 3)
    write_lines(tmp_path / "table.csv", ["a,b", "1.5,2", "2.5,1", "4.5,7"])


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.command_line)
def test_error_names_flag_on_command_line_and_keyword_in_python(cli, mistake):
    command, path, *flags = mistake.command_line.split()
    assert mistake.flag_text in cli.expect_error(command, path, *flags)

    # Running second, this also shows that the command restores the style of the process.
    built_models = []

    def build_model(pipeline):
        rows = pipeline | ReadRows(path, **mistake.read_settings)
        built_models.append(rows | mistake.create_fit())
        return built_models[0]

    with pytest.raises(InputError, match=re.escape(mistake.keyword_text)) as exception_info:
        collect_elements(build_model)
    assert "--" not in str(exception_info.value)
    assert bool(built_models) is mistake.is_raised_in_job


@pytest.mark.slow
def test_error_from_worker_process_names_flag(cli):
    beam_flags = [
        "--runner=FnApiRunner",
        "--direct_running_mode=multi_processing",
        "--direct_num_workers=2",
    ]
    message = cli.expect_error("fit", "visits.txt", "--min-entropy=1", *beam_flags)
    assert "lower --min-entropy" in message
