"""The records of a selection probe: `answers.jsonl` and `report.json`. `docs/reference/formats.md` describes them."""

from typing import Literal

from ctxagent.store.trajectory import Record

Method = Literal["logits", "generate"]
Choice = Literal["A", "B", "tie", "unparsed", "too_long"]


class Answer(Record):
    """`margin` is A's logit less B's, where both are known. `reply` is the end of what the model wrote."""

    choice: Choice
    method: Method
    margin: float | None = None
    prompt_tokens: int | None = None
    reply: str = ""


class KeptAnswer(Answer):
    """`model` is a digest of the model and its settings, and `question` of what it was asked."""

    version: Literal[1] = 1
    model: str
    question: str
    label: str
    pair: str
    correct: Literal["A", "B"]


class Rate(Record):
    """A mean over `pairs`, with its 95% interval."""

    value: float
    interval: tuple[float, float]
    pairs: int


class Group(Record):
    """`accuracy` is None if all `pairs` are `too_long` for the model."""

    pairs: int
    too_long: int
    accuracy: Rate | None


class Difference(Record):
    """In accuracy, on the pairs that both models could read."""

    value: float
    interval: tuple[float, float]
    pairs: int
    p_value: float


class ModelScore(Group):
    """`unparsed` and `ties` count questions. `position_bias` is the share that chose A less the share that should."""

    model: str
    method: str
    unparsed: int
    ties: int
    both_orders: Rate | None
    order_free: Rate | None
    chose_a: Rate | None
    position_bias: float | None
    mean_margin: float | None
    versus_first: Difference | None
    by_kind: dict[str, Group]
    by_length: dict[str, Group]


class ProbeReport(Record):
    version: Literal[1] = 1
    pairs: int
    models: list[ModelScore]
