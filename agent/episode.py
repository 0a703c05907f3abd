"""The state of one try at an issue, and its limits. A live run and a resumed one build it from the same records."""

import re
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ctxagent.agent.gate.change_records import files_left_out, from_record
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.result import status_of
from ctxagent.agent.tools.arguments import own_words
from ctxagent.agent.tools.submit import check_proof, standing_verdict
from ctxagent.common.events import ignore
from ctxagent.store.config import AgentConfig
from ctxagent.store.trajectory import Briefing, End, Fold, Step, StopReason, Usage

_LONGEST_CYCLE = 4
_VARYING = re.compile(r"\bo\d+\b|\d+\.\d+ ?m?s\b|0x[0-9a-f]+")  # Reply ids, durations and addresses.


class Spent(NamedTuple):
    """What a run has used before this try. It counts against the limits."""

    tries: int = 0
    usage: Usage = Usage()
    seconds: float = 0


class Episode:
    """Counts the steps that are committed to it, hands them to `save`, and says when a limit is reached.

    `spent_by_others` gives the usage of other attempts that share the limits on cost and tokens.
    """

    def __init__(
        self,
        gate: Gate,
        limits: AgentConfig,
        save: Callable[[Step | Fold], None] = ignore,
        earlier: Spent | None = None,
        spent_by_others: Callable[[], Usage] = Usage,
    ) -> None:
        earlier = earlier or Spent()
        self.gate = gate
        self.limits = limits
        self.steps = 0
        self.tries = earlier.tries + 1
        self.usage = earlier.usage
        self._save = save
        self._spent_by_others = spent_by_others
        self._earlier_seconds = earlier.seconds
        self._began: float | None = None
        self._fingerprints: list[int] = []
        self._acts_once_a_turn = False

    def start_clock(self) -> None:
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + (time.monotonic() - self._began if self._began else 0)

    def commit(self, event: Step | Fold) -> None:
        """Count an event that has just happened, and save it."""
        self._count(event)
        self._save(event)

    def replay(self, events: Iterable[Briefing | Step | Fold]) -> None:
        """Rebuild the state from stored events, without running anything."""
        for event in events:
            if isinstance(event, Briefing):
                self.tries, self.usage = event.tries, event.spent or self.usage
                continue
            if isinstance(event, Step):
                for call, reply in zip(event.turn.calls, event.replies, strict=False):
                    files = {change.path: from_record(change, self.gate.tracker) for change in reply.changes}
                    self.gate.record(reply, files, own_words(call))
                self._earlier_seconds += event.turn.seconds + sum(reply.seconds for reply in event.replies)
            self._count(event)
        self._fingerprints.clear()  # Whoever resumes a run that went in circles wants it to try again.

    def repeats_with(self, step: Step) -> int:
        """Count how often in a row the model will have done the same, once `step` is committed."""
        return repeats([*self._fingerprints, fingerprint(step)])

    def limit_reached(self) -> StopReason | None:
        limits = self.limits
        if self.steps >= limits.max_steps or self._last_step_would_be_wasted():
            return "steps"
        if spent := budget_spent(limits, self.usage + self._spent_by_others()):
            return spent
        if limits.max_time and self.seconds >= limits.max_time:
            return "time"
        return "repeating" if repeats(self._fingerprints) >= limits.max_repeats else None

    def end(self, reason: StopReason, error: str | None = None) -> End:
        """Sum the episode up as its end record."""
        replies = list(self.gate.replies.values())
        submitted = next((reply for reply in reversed(replies) if reply.summary is not None), None)
        standing = submitted if submitted and submitted.final else standing_verdict(self.gate)
        proof, verdict = (standing.proof, standing.verdict) if standing else (None, None)
        return End(
            status="error" if error else status_of(bool(self.gate.tracker.patch()), self.limits.kind, proof, verdict),
            kind=self.limits.kind,
            stop_reason=reason,
            steps=self.steps,
            refusals=[reply.findings[0].code for reply in replies if reply.findings],
            summary=submitted.summary if submitted else None,
            proof=proof,
            evidence=list(self.gate.tracker.evidence()),
            usage=self.usage,
            seconds=self.seconds,
            error=error,
            tries=self.tries,
            left_out=files_left_out(replies),
            **dict(verdict or {}),
        )

    def _last_step_would_be_wasted(self) -> bool:
        """Whether one action is left and no reply could be its proof, so that the next try may as well start now."""
        if self.tries >= self.limits.tries or not 0 < self.steps == self.limits.max_steps - 1:
            return False
        lacks_proof = self.limits.kind == "fix" and all(check_proof(self.gate, reply) for reply in self.gate.replies)
        return self._acts_once_a_turn and lacks_proof

    def _count(self, event: Step | Fold) -> None:
        if isinstance(event, Fold):
            self.gate.fold(event.folded)
            return
        self._acts_once_a_turn = event.turn.form == "text"
        self.gate.show_replies()
        self.steps = event.number
        self.usage += event.turn.usage
        self._fingerprints.append(fingerprint(event))


def budget_spent(limits: AgentConfig, usage: Usage) -> StopReason | None:
    if limits.max_tokens and usage.total_tokens >= limits.max_tokens:
        return "tokens"
    return "cost" if limits.max_cost and (usage.cost or 0) >= limits.max_cost else None


def fingerprint(step: Step) -> int:
    """Hash a step's calls and results. A command whose output changes is making progress."""
    calls = tuple((call.name, call.arguments) for call in step.turn.calls)
    results = tuple(
        (_VARYING.sub("", reply.shown_output), reply.exit_code, reply.undone or repr(reply.changes))
        for reply in step.replies
    )
    return hash((calls, results))


def repeats(fingerprints: list[int]) -> int:
    """How many times in a row the latest step, or the latest few, have happened."""
    most = 0
    for length in range(1, min(_LONGEST_CYCLE, len(fingerprints)) + 1):
        cycle, times = fingerprints[-length:], 1
        while fingerprints[-(times + 1) * length : -times * length] == cycle:
            times += 1
        most = max(most, times)
    return most
