"""Matches the config's rules to fully qualified names."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from ...ops.runtime import suggestion
from ..config import REGEX_PREFIX, ConfigError

MAX_SECONDS = 10.0  # of processor time, for one pattern on all of a model's names


class Match(NamedTuple):
    pattern: str
    direct: bool  # it names the parameter or its own module, not a module further out


class TimedPattern:
    """A rule's regular expression. Backtracking can take years, so its running time is limited."""

    def __init__(self, rule: str) -> None:
        self._rule, self._seconds_left = rule, MAX_SECONDS
        self._compiled = regex.compile(rule.removeprefix(REGEX_PREFIX))

    def matches(self, name: str, whole: bool = True) -> bool:
        match, start = self._compiled.fullmatch if whole else self._compiled.search, time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            return match(name, timeout=self._seconds_left) is not None
        except TimeoutError:
            raise ConfigError(
                f"rule {self._rule!r} ran for over {MAX_SECONDS:g} seconds, which is the limit; "
                "remove repeats inside repeats, or alternatives that match the same text"
            ) from None
        finally:
            self._seconds_left -= time.thread_time() - start


class Rules:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = {p: TimedPattern(p) if p.startswith(REGEX_PREFIX) else None for p in patterns}
        self._regexes = {pattern: timed for pattern, timed in self._patterns.items() if timed}
        self._matching: dict[str, list[str]] = {}  # by name, since many weights share their outer modules

    def matches(self, parameter: str) -> Iterator[Match]:
        """The rules for a parameter, winner first: exact names, then regexes, each from the inside out."""
        parts = parameter.split(".")
        names = [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
        for depth, name in enumerate(names):
            if name in self._patterns:
                yield Match(name, direct=depth < 2)
        for depth, name in enumerate(names):
            if name not in self._matching:
                self._matching[name] = [p for p, timed in self._regexes.items() if timed.matches(name)]
            for pattern in self._matching[name]:
                yield Match(pattern, direct=depth < 2)

    def check_each_matches(self, names: list[str]) -> None:
        known = set(names)
        for pattern, timed in self._patterns.items():
            if any(map(timed.matches, names)) if timed else pattern in known:
                continue
            if timed and (partial := next((n for n in names if timed.matches(n, whole=False)), None)):
                advice = f"it must match a whole name, and matches only a part of {partial!r}"
            elif not timed and "*" in pattern:
                advice = f"a pattern is a regular expression that starts with {REGEX_PREFIX!r}"
            elif not timed and any(name.endswith(f".{pattern}") for name in names):
                advice = f"a name must be whole, so for all that end so, write '{REGEX_PREFIX}.*[.]{pattern}'"
            else:
                advice = suggestion(pattern.removeprefix(REGEX_PREFIX).replace("\\", ""), names)
            raise ConfigError(f"rule {pattern!r} matches nothing; {advice}")
