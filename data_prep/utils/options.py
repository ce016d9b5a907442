"""One declaration of an option gives its validation, its conversion and its command-line argument."""

import argparse
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from data_prep.errors import InputError


class Option(NamedTuple):
    """An option's type with its msgspec constraints, and the help that says what it takes."""

    type: Any
    help: str
    metavar: str | None = None

    def convert(self, name: str, value: Any) -> Any:
        """``value`` as ``type``. It may be text, with commas between the numbers of a list. None stays None."""
        if value is None:
            return None
        try:
            parsed = _parse_text(value, inspect.type_info(self.type)) if isinstance(value, str) else value
            return msgspec.convert(parsed, self.type, strict=False, dec_hook=lambda cls, item: cls(item))
        except msgspec.ValidationError as error:
            raise InputError(f"--{name} cannot be {value!r}. {error}. Its meaning: {self.help}.") from None

    def add_argument(self, parser: argparse._ActionsContainer, name: str, **details: Any) -> None:
        """Add ``--name``, spelt with hyphens and with underscores. Its value stays text, for ``convert``."""
        flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        if self.type is bool and "action" not in details:
            details |= {"nargs": "?", "const": True, "metavar": "true|false"}
        elif self.metavar:
            details["metavar"] = self.metavar
        parser.add_argument(*flags, help=self.help, **details)


def _parse_text(text: str, info: inspect.Type) -> Any:
    """The choice that ``text`` names in any case, or the numbers in it where ``info`` takes numbers."""
    if isinstance(info, inspect.LiteralType):
        return next((choice for choice in info.values if str(choice).casefold() == text.casefold()), text)
    members = info.types if isinstance(info, inspect.UnionType) else [info]
    if not any(isinstance(member, inspect.IntType | inspect.FloatType | inspect.ListType) for member in members):
        return text
    try:
        numbers = [int(part) if part.strip().lstrip("-").isdecimal() else float(part) for part in text.split(",")]
    except ValueError:
        return text
    return numbers if len(numbers) > 1 else numbers[0]
