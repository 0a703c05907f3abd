"""SFT examples: runs that are worth imitating, as token sequences in the student's own prompt."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ctxagent.agent.policies import text_form, tool_form
from ctxagent.agent.prompts.briefing import TaskPrompt, new_history
from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.models.prompts import PromptBuilder
from ctxagent.models.tool_prompts import ToolPrompts
from ctxagent.store.config import ActionForm, AgentConfig
from ctxagent.store.training import CHOSEN_NAME, Chosen, read_chosen
from ctxagent.store.trajectory import Step, Turn
from ctxagent.store.trajectory_file import Trajectory, read_trajectory

IGNORED = -100


class SftExample(NamedTuple):
    """One sequence to imitate. Each label is its token, or IGNORED.

    With image `files`, the ids are an outline, and the labels begin after the last image.
    """

    ids: Sequence[int]
    labels: Sequence[int]
    files: tuple[Path, ...] = ()


def worthy_runs(folder: Path, left_out: Counter[str]) -> Iterator[tuple[Chosen, Trajectory]]:
    """Yield the runs that were resolved or chosen, and in which every hunk rests on valid citations alone."""
    for chosen in read_chosen(folder) if (folder / CHOSEN_NAME).is_file() else _resolved(folder, left_out):
        try:
            trajectory = read_trajectory(folder / chosen.run)
        except InputError:
            left_out["runs without a trajectory of ours"] += 1
            continue
        if is_well_cited(trajectory):
            yield chosen, trajectory
        else:
            left_out["runs with a hunk that is not well cited"] += 1


def is_well_cited(trajectory: Trajectory) -> bool:
    hunks = trajectory.end.evidence if trajectory.end else []
    return bool(hunks) and all(hunk.citations and all(c.verdict == "valid" for c in hunk.citations) for hunk in hunks)


def _resolved(folder: Path, left_out: Counter[str]) -> Iterator[Chosen]:
    batch = BatchFolder(folder.absolute())
    for outcome in batch.outcomes():
        if outcome.status == "resolved":
            run = str(batch.attempt(outcome.instance_id, outcome.attempt))
            yield Chosen(run=run, by="tests", task=outcome.instance_id, repo=outcome.repo)
        else:
            left_out["runs that did not resolve their task"] += 1


async def to_example(
    trajectory: Trajectory,
    prompts: PromptBuilder,
    agent: AgentConfig,
    window: int,
    actions: ActionForm = "text",
    reply_limit: int | None = None,
) -> SftExample:
    """Encode a run in the student's form, with labels on only those turns that the gate and the tools accepted.

    Steps past the student's own limit are left out, and so are words that would take a turn past its `reply_limit`.
    """
    assert trajectory.briefing
    paths = (reply.path for step in trajectory.steps for reply in step.replies if reply.path)
    agent = updated(agent, kind=trajectory.briefing.config.get("agent", {}).get("kind", "fix"))
    history = new_history(agent, window, TaskPrompt(trajectory.briefing.task_prompt, next(paths, "README.md")))
    native = await ToolPrompts.create(prompts, tool_form.chat_tools(history.tools)) if actions == "tools" else None
    ids: list[int] = []
    labels: list[int] = []
    if native:
        steps = _whole_turns(trajectory.steps, thinks=not history.brief)
    else:
        steps = _single_actions(trajectory.steps, prose=not history.brief)
    for step in islice(steps, agent.max_steps):
        if native:
            prompt = (await native.conversation(history.system, tool_form.conversation(history))).ids
            answer = await native.answer(tool_form.said(step.turn))
            if reply_limit and len(answer) > reply_limit:
                step = updated(step, turn=Turn(calls=step.turn.calls))
                answer = await native.answer(tool_form.said(step.turn))
        else:
            prompt = (await prompts.conversation(*text_form.conversation(history))).ids
            answer = await prompts.answer(text_form.said(step.turn))
        was_accepted = not any(each.findings or each.text.startswith(f"[{each.id}] Error:") for each in step.replies)
        labels += [IGNORED] * (len(prompt) - len(ids)) + (answer if was_accepted else [IGNORED] * len(answer))
        ids = prompt + answer
        history.steps.append(step)
    return SftExample(ids, labels)


def _whole_turns(steps: list[Step], *, thinks: bool) -> Iterator[Step]:
    """Keep of each turn that acted its words and the calls that were carried out, and none of the teacher's ids."""
    for step in filter(lambda step: step.replies, steps):
        thinking, said = text_form.thinking_and_prose(step.turn)
        native = {"reasoning": thinking if thinks else ""}
        turn = Turn(text=said.strip(), calls=step.turn.calls[: len(step.replies)], native=native)
        yield Step(number=step.number, turn=turn, replies=step.replies)


def _single_actions(steps: list[Step], *, prose: bool) -> Iterator[Step]:
    """Split a teacher's turns with several tool calls, since the text form has one action to a turn."""
    for step in steps:
        thinking, said = text_form.thinking_and_prose(step.turn) if prose else ("", "")
        said = said if step.turn.form == "text" else f"{said}\n".lstrip()
        for call, reply in zip(step.turn.calls, step.replies, strict=False):
            text = said + text_form.canonical_action(call)
            turn = Turn(text=text, calls=[call], form="text", native={"reasoning": thinking})
            yield Step(number=step.number, turn=turn, replies=[reply])
            thinking = said = ""
