"""What judges are scored on and trained on. `docs/guides/judge.md` describes the files."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from ctxagent.store.pair import Split
from ctxagent.store.trajectory import Record, Usage

Spans = list[tuple[int, int]]
Name = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]


class Message(Record):
    role: str
    content: str


class Row(Record):
    """A row of Long-RewardBench, or of any preference set. The fields from `version` on are in our own rows alone.

    `candidates` are best first. `grades` (0 to 1) and `ways` go with the answers, and `critical` with the prompt and
    then the answers. An official row has no `split`.
    """

    prompt_template: list[Message]
    tasktype: Literal["PairWise", "BestOfN"] = "PairWise"
    subtype: Name = ""
    chosen: str | None = None
    rejected: str | None = None
    candidates: list[str] = []
    source: Name = ""
    subset: Name = ""
    ctx_length_for_length: Name = ""

    version: Literal[1] = 1
    id: Name = ""
    split: Split | None = None
    evaluation: bool = False
    gold: str = ""
    grades: list[float] = []
    ways: list[str] = []
    critical: list[Spans] = []

    @property
    def prompt(self) -> str:
        return "\n\n".join(message.content for message in self.prompt_template)

    @property
    def answers(self) -> list[str]:
        pair = [answer for answer in (self.chosen, self.rejected) if answer is not None]
        return self.candidates if self.tasktype == "BestOfN" else pair

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not 2 <= len(self.answers) <= 4:
            raise ValueError("it needs `chosen` and `rejected`, or the `tasktype` BestOfN and 2 to 4 `candidates`")
        if len(self.grades) not in (0, len(self.answers)):
            raise ValueError("it needs one of `grades` for each answer, or none")
        if self.critical:
            _check_spans([self.prompt, *self.answers], self.critical)
        return self


class JudgeExample(Record):
    """A judgement to learn, of `answer` to `task`. After a vote, `losers` are judgements to turn away from."""

    version: Literal[1] = 1
    id: str
    task: str
    answer: str
    critical: list[Spans]
    length: str
    judgement: str
    losers: list[str] = []
    labels: Literal["model-labelled", "rule-written"]
    by: list[str]
    evaluation: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        _check_spans([self.task, self.answer], self.critical)
        return self


def _check_spans(texts: list[str], spans: list[Spans]) -> None:
    edges = [[0, *(edge for span in own for edge in span), len(text)] for text, own in zip(texts, spans, strict=False)]
    if len(spans) != len(texts) or any(own != sorted(own) for own in edges):
        raise ValueError("its `critical` spans do not fit its text")


class Cell(Record):
    """`accuracy` is the share of positions that match the gold order, and `exact` that of whole orders.

    Both are over the `items` that did not fail, and come with 95% intervals. `unparsed` is a share of questions.
    """

    items: int
    accuracy: float
    interval: tuple[float, float]
    chance: float
    exact: float
    exact_interval: tuple[float, float]
    exact_chance: float
    unparsed: float
    tied: int
    cut: int


class JudgeReport(Record):
    """As in the paper, `by_task`, `by_length` and `by_models` are of the pairwise items alone."""

    version: Literal[1] = 1
    model: str
    settings: dict[str, Any]
    failed: int
    overall: Cell
    by_form: dict[str, Cell]
    by_task: dict[str, Cell]
    by_length: dict[str, Cell]
    by_models: dict[str, Cell]
    usage: Usage
