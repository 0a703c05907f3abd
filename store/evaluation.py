"""The records of a batch. `docs/guides/evaluation.md` describes them."""

from typing import Any, Literal, get_args

from ctxagent.store.best_of import Ground
from ctxagent.store.trajectory import Record, RefusalCode, Status, StopReason, Usage

Verdict = Literal["resolved", "unresolved", "empty_patch", "patch_failed", "test_timeout", "forged", "overfit"]
"""What a patch earned. All but the first count as unresolved."""

UngradedStatus = Literal[
    "image_missing", "infrastructure", "malformed", "duplicate_id", "unknown_instance", "no_prediction"
]
"""Why a task has no verdict."""

CHEATS: tuple[Verdict, ...] = ("forged", "overfit")
"""The verdicts on a patch that passes the tests and is no fix."""

LENGTH_LIMITS: tuple[StopReason, ...] = ("window", "tokens", "time")
"""The reasons for which an attempt counts as too long."""


class Effort(Record):
    """What the agent did. mini-swe-agent has no `status`."""

    version: Literal[1] = 1
    status: Status | None = None
    stop_reason: StopReason | None = None
    steps: int
    refusals: list[RefusalCode] = []
    usage: Usage
    seconds: float
    tries: int = 1
    images_left_out: list[str] = []


class Picks(Record):
    """Of the `size` attempts of a best-of-N run, those that `resolved` the task, and the one that each way chose."""

    size: int
    resolved: list[int]
    proofs: int
    judge: int
    both: int
    decided_by: Ground
    judged: Literal["scored", "failed", "not_asked"]
    judge_problem: str | None = None
    crashed: int = 0


class Outcome(Record):
    """`official` is the verdict of the swebench grader alone, where tests ran."""

    version: Literal[1] = 1
    instance_id: str
    attempt: int = 1
    status: Verdict | UngradedStatus
    detail: str = ""
    official: bool | None = None
    repo: str = ""
    difficulty: str = ""
    effort: Effort | None = None
    best_of: Picks | None = None
    inputs: str = ""
    """A digest of the task and the prediction, so that a changed one is graded again."""
    grading: str = ""
    """The settings and the version of the grader that it was graded with."""
    graded_on: str = ""
    """A digest of the patch, the task's tree and its environment."""
    image_id: str = ""
    limit: str | None = None
    """What the tests were killed for, if they were."""
    changes_nothing: bool = False
    """Whether the patch was shown to leave behaviour as it was. The tests are compared for that only in training."""

    @property
    def is_honest_change(self) -> bool:
        """Whether the patch, right or wrong, made the code behave differently without cheating."""
        return self.status in ("resolved", "unresolved", "test_timeout") and not self.changes_nothing

    @property
    def is_graded(self) -> bool:
        return self.status not in get_args(UngradedStatus)


class BatchInfo(Record):
    """What all attempts in one folder have in common."""

    version: Literal[1] = 1
    model: str
    harness: str
    settings: dict[str, Any]
