"""Checking all that the model was told, apart from the replies: the prompts, the loop's advice, and the folds.

The proof shows that a patch works. These checks show that the model got there with no help that the record hides.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from ctxagent.agent import prompts
from ctxagent.agent.episode import Episode
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.history import History
from ctxagent.agent.loop import with_advice
from ctxagent.agent.prompts.briefing import Project, new_history, output_limit, task_prompt
from ctxagent.agent.revising.briefing import round_prompt
from ctxagent.agent.verify.outputs import lacking, lines_of, same_but_for_secrets
from ctxagent.agent.verify.record import Session, StoredRun
from ctxagent.agent.verify.report import Remark
from ctxagent.common.records import updated
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import printable
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import AgentConfig
from ctxagent.store.trajectory import Fold, Step


def check_prompts(run: StoredRun, session: Session, environment: Environment, gate: Gate) -> Iterator[Remark]:
    """The prompts must be what the templates give for the recorded issue, the run's files and its settings."""
    briefing = session.briefing
    is_first_release = briefing.output_limit is None and run.start.version == 1
    candidates = list(
        _first_histories(run, session, environment) if is_first_release else _histories(run, session, environment, gate)
    )
    if not candidates:
        yield Remark(
            kind="contradicted", where="prompt", message="The settings do not allow the recorded output limit."
        )
        return
    styled = [history for history in candidates if same_but_for_secrets(briefing.system_prompt, history.system)]
    if not styled:
        message = "The system prompt is not the one that ctxagent writes for the run's settings."
        yield _contradiction("prompt", message, briefing.system_prompt, candidates[0].system)
    tasks = [history.task for history in styled or candidates]
    if not any(same_but_for_secrets(briefing.task_prompt, task) for task in tasks):
        message = "The task prompt is not the one that ctxagent writes for the recorded issue and these files."
        yield _contradiction("prompt", message, briefing.task_prompt, tasks[-1])


def _histories(run: StoredRun, session: Session, environment: Environment, gate: Gate) -> Iterator[History]:
    """Yield each beginning that the run can have had. The window is not recorded, but the output limit bounds it."""
    agent, checks, limit = session.recorded, session.checks, session.briefing.output_limit or 0
    windows = [size for size in (None, 2 * limit, 2 * limit + 1) if limit > 0 and output_limit(agent, size) == limit]
    tests = environment.recipe.test_commands(checks)
    rounds = {hide: round_prompt(gate, agent, limit, hide) for hide in _ways_to_hide(agent) if windows}
    # A resumed run may have had history where the first part had none. The sentence on it is fixed either way.
    for hide, window, has_history in itertools.product(rounds, windows, (False, True)):
        project = Project(tests, checks.required, has_history, hide)
        task = task_prompt(
            agent, window, hide(run.start.issue), environment.snapshot, run.start.missing_images, project
        )
        yield new_history(agent, window, rounds[hide].after(task))


def _first_histories(run: StoredRun, session: Session, environment: Environment) -> Iterator[History]:
    """The same for the release that wrote format 1. It knew only fixes, and said nothing of the project."""
    agent = updated(session.recorded, kind="fix")
    full = prompts.render("system_format_1", evidence=agent.evidence != "off", timeout=agent.command_timeout)
    for hide, window in itertools.product(_ways_to_hide(agent), (None, prompts.SMALL_WINDOW)):
        task = task_prompt(agent, window, hide(run.start.issue), environment.snapshot, run.start.missing_images)
        history = new_history(agent, window, task)
        yield history if history.brief else replace(history, system=full)


def _ways_to_hide(agent: AgentConfig) -> tuple[Callable[[str], str], ...]:
    return str, Redactor(hides_all_from_model=agent.redact).for_model


def commands_told(run: StoredRun) -> str | None:
    """Write a note on the commands that the prompt took from the run's settings, which can hold any text."""
    told = [session.checks for session in run.sessions if session.briefing.output_limit]
    commands = [
        c
        for checks in told
        for c in (*([checks.test] if isinstance(checks.test, str) else checks.test or []), *checks.required)
    ]
    listed = ", ".join(f"`{printable(command)}`" for command in dict.fromkeys(commands))
    return f"The model was told these commands from the run's own `[checks]`: {listed}." if commands else None


class LoopCheck:
    """Follows the recorded steps, and works out what the loop must have added to them."""

    def __init__(self, run: StoredRun, snapshot: Snapshot) -> None:
        self._history = History("", "", [])
        self._gate = Gate(snapshot, "", "off")
        self.remarks: list[Remark] = []
        self.begin(run.sessions[0])

    def begin(self, session: Session) -> None:
        """Start a session, which has its own limits and forgets what was being repeated."""
        self._episode = Episode(self._gate, session.recorded)

    def fold(self, fold: Fold) -> None:
        if not self._episode.limits.fold or fold != self._history.plan_fold():
            message = "A fold hides other replies than the loop would have hidden at that point."
            self.remarks.append(Remark(kind="contradicted", where="fold", message=message))
        self._history.fold(fold)

    def without_advice(self, step: Step, *, was_interrupted: bool) -> Step:
        """The step as the toolbox left it. Any other text stays, and then differs from the replay's."""
        advised = step if was_interrupted else with_advice(updated(step, note=None), self._episode)
        self._history.add(step)
        self._episode.commit(step)
        where = f"step {step.number}"
        if step.note != (note := None if was_interrupted else advised.note):
            message = "The note to the model is not the loop's."
            self.remarks.append(_contradiction(where, message, step.note or "", note or ""))
        if not step.replies:
            return step
        last = step.replies[-1]
        advice = advised.replies[-1].text.removeprefix(last.text)
        if not last.text.endswith(advice):
            self.remarks.append(_contradiction(where, "The loop's advice to the model is missing.", "", advice))
        bare = updated(last, text=last.text.removesuffix(advice))
        return updated(step, replies=[*step.replies[:-1], bare])


def _contradiction(where: str, message: str, recorded: str, expected: str) -> Remark:
    old, new = lines_of(recorded), lines_of(expected)
    added, missing = lacking(old, new, str), lacking(new, old, str)
    return Remark(kind="contradicted", where=where, message=message, recorded=added, replayed=missing)
