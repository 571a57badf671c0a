"""The argument parser class of every command."""

import argparse
from typing import Any, NoReturn

from beam_epca.errors import InputError


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that raises `InputError` instead of exiting.

    Attributes:
        accepts_beam_options: Whether the command runs a pipeline.
    """

    accepts_beam_options = False

    def __init__(self, **options: Any) -> None:
        # An abbreviation could be a typo, and a flag that is added later would change its meaning.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")

    @property
    def flags(self) -> set[str]:
        """All flags of this parser, such as "--output"."""
        return set(self._option_string_actions)

    def is_switch(self, flag: str) -> bool:
        """Return whether `flag` is a flag of this parser that takes no value."""
        return flag in self.flags and self._option_string_actions[flag].nargs == 0

    def list_opposite_flags(self, flag: str) -> list[str]:
        """Return the other switches that set the same setting as `flag`: one, or none."""
        flag_action = self._option_string_actions[flag]
        return [
            action.option_strings[0]
            for action in self._actions
            if action.dest == flag_action.dest and action is not flag_action
        ]
