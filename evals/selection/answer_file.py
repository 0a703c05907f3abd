"""`answers.jsonl`: each answer as it arrives, so that no question is paid for twice."""

import json
from pathlib import Path

from pydantic import ValidationError

from ctxagent.store.errors import InputError
from ctxagent.store.probe import KeptAnswer
from ctxagent.store.text import decode_saved_text


class AnswerFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._answers: dict[tuple[str, str], KeptAnswer] = {}
        text = decode_saved_text(path.read_bytes(), str(path)) if path.exists() else ""
        self._ends_mid_line = not text.endswith("\n") and bool(text)
        for number, line in enumerate(text.split("\n"), 1):
            try:
                answer = KeptAnswer.model_validate(json.loads(line))
            except ValidationError:
                raise InputError(
                    f"{path}, line {number}, is no answer that this release reads. Choose another --out."
                ) from None
            except ValueError:  # Blank, or cut short by a crash. Its question is asked again.
                continue
            self._answers[answer.model, answer.question] = answer

    def get(self, model: str, question: str) -> KeptAnswer | None:
        return self._answers.get((model, question))

    def add(self, answer: KeptAnswer) -> None:
        with self._path.open("a", encoding="ascii") as file:
            file.write("\n" * self._ends_mid_line + json.dumps(answer.model_dump()) + "\n")
        self._ends_mid_line = False
        self._answers[answer.model, answer.question] = answer
