"""The start of each --help: a one-line usage, two examples and a description."""

import argparse
from typing import Any, NamedTuple


class CommandHelp(NamedTuple):
    """The text that precedes the flags of one command.

    Attributes:
        usage: The arguments that the command requires.
        description: One sentence.
        examples: Complete command lines, without the program name.
    """

    usage: str
    description: str
    examples: tuple[str, str]

    def get_parser_options(self) -> dict[str, Any]:
        """Return the arguments of `ArgumentParser` that print this text."""
        example_lines = "".join(f"  beam-epca {example}\n" for example in self.examples)
        return {
            "usage": f"%(prog)s {self.usage} [options]",
            "description": f"examples:\n{example_lines}\n{self.description}",
            "formatter_class": argparse.RawDescriptionHelpFormatter,
        }


FIT_EXAMPLE = "fit visits.txt --weighting tfidf --components 16 --output out"
PROJECT_EXAMPLE = "project new.txt --model out/model --output scored"
EVENT_FLAGS = "--user-column user --item-column item"

ROOT_HELP = CommandHelp(
    "COMMAND",
    "Embeddings and dimensionality reduction for sparse data, by exact PCA.\n"
    "For the options of a command, run: beam-epca COMMAND --help",
    (FIT_EXAMPLE, PROJECT_EXAMPLE),
)
COMMAND_HELP = {
    "fit": CommandHelp(
        "INPUT... --output DIR",
        "Fit a model, and write an embedding of each input row.",
        (FIT_EXAMPLE, f"fit clicks.csv {EVENT_FLAGS} --passthrough user --output users"),
    ),
    "project": CommandHelp(
        "INPUT... --model DIR/model --output DIR",
        "Write embeddings of new rows with a saved model.",
        (PROJECT_EXAMPLE, "project new.txt --model out/model --top-n 10 --output recommended"),
    ),
    "update": CommandHelp(
        "INPUT... --state DIR --partition NAME --output DIR",
        "Store one partition, such as a day, refit on the retained ones, and write embeddings.",
        (
            f"update clicks.csv {EVENT_FLAGS} --state state --partition 01 --output daily",
            "update clicks.csv --state state --partition 02 --keep-last 30 --output daily",
        ),
    ),
    "stream": CommandHelp(
        "INPUT... --output DIR",
        "Score unbounded input with a saved model, or fit a model to each window.",
        (
            "stream incoming/ --model out/model --output live",
            "stream incoming/ --window 1h --components 16 --output hourly",
        ),
    ),
    "select": CommandHelp(
        "INPUT... --method METHOD --output DIR",
        "Feature selection: keep a subset of the original columns.",
        (
            "select visits.txt --method entropy --max-columns 100 --output selected",
            "select visits.txt --method correlation --min-count 5 --output selected",
        ),
    ),
    "evaluate": CommandHelp(
        "INPUT... --output DIR",
        "Compare settings by classifier accuracy or, without labels, by recommendations.",
        (
            "evaluate visits.txt --components 16 --output compared",
            "evaluate visits.txt --components 16 --sweep-weighting tfidf,degree --output compared",
        ),
    ),
    "report": CommandHelp(
        "DIR",
        "Write DIR/report.html, with charts of a run's model.",
        ("report out", "report out --names names.csv"),
    ),
    "sample": CommandHelp(
        "FILE",
        "Generate a labeled visit file for trying the commands.",
        ("sample sample.txt", "sample small.txt --rows 200 --sites 1000"),
    ),
}
