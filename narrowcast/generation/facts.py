"""Spares a call all walks over a model but one, if the model is as the last call found it."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..integrations.transformers.fingerprint import Fingerprint

Answer = TypeVar("Answer")


class ModelFacts:
    """Remembers what was asked of a model, for as long as its fingerprint and its forward hooks stay."""

    def __init__(self) -> None:
        self._seen: tuple[list[Any], ...] | None = None
        self._answers: dict[Any, Any] = {}

    def refresh(self, model: Any) -> None:
        now = Fingerprint(model)
        if (seen := (now.structure, now.addresses, now.hooks)) != self._seen:
            self._seen, self._answers = seen, {}

    def forget(self) -> None:
        """Until the next `refresh`, each question walks the model."""
        self._seen, self._answers = None, {}

    def ask(self, question: Callable[[Any], Answer], model: Any) -> Answer:
        answers = self._answers if self._seen else {}
        if question not in answers:
            answers[question] = question(model)
        return answers[question]  # type: ignore[no-any-return]
