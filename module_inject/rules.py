"""Matches the config's rules to fully qualified names."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..ops.checks import suggestion
from .config import REGEX_PREFIX, ConfigError


class Match(NamedTuple):
    pattern: str
    direct: bool  # it names the parameter or its own module, not a module further out


class Rules:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = list(patterns)
        self._regexes = {
            p: re.compile(p.removeprefix(REGEX_PREFIX)) for p in self._patterns if p.startswith(REGEX_PREFIX)
        }

    def matches(self, parameter: str) -> Iterator[Match]:
        """The rules for a parameter, winner first: exact names, then regexes, each from the inside out."""
        parts = parameter.split(".")
        names = [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
        for depth, name in enumerate(names):
            if name in self._patterns:
                yield Match(name, direct=depth < 2)
        for depth, name in enumerate(names):
            for pattern, regex in self._regexes.items():
                if regex.fullmatch(name):
                    yield Match(pattern, direct=depth < 2)

    def check_each_matches(self, names: list[str]) -> None:
        for pattern in self._patterns:
            regex = self._regexes.get(pattern)
            if any(map(regex.fullmatch, names)) if regex else pattern in names:
                continue
            if regex and (partial := next(filter(regex.search, names), None)):
                advice = f"it must match a whole name, and matches only a part of {partial!r}"
            elif not regex and "*" in pattern:
                advice = f"a pattern is a regular expression that starts with {REGEX_PREFIX!r}"
            elif not regex and any(name.endswith(f".{pattern}") for name in names):
                advice = f"a name must be whole, so for all that end so, write '{REGEX_PREFIX}.*[.]{pattern}'"
            else:
                advice = suggestion(pattern.removeprefix(REGEX_PREFIX).replace("\\", ""), names)
            raise ConfigError(f"rule {pattern!r} matches nothing; {advice}")
