"""The `teach` stage: a stronger model attempts the tasks that the policy never solved, within a limit on cost."""

from ctxagent.common.errors import CtxagentError, DiskFullError
from ctxagent.common.text import redact
from ctxagent.store.config import AgentConfig, Config
from ctxagent.store.evaluation import Outcome
from ctxagent.store.records import write_lines
from ctxagent.training.nightly.context import NightContext, StageResult
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.rollouts import outcomes_in, run_attempts
from ctxagent.training.nightly.settings import named_model
from ctxagent.training.nightly.tasks import training_tasks


class TeachResult(StageResult):
    teacher_attempts: int
    teacher_resolved: int
    teacher_cost: float


async def teach(context: NightContext) -> TeachResult:
    """Start only as many attempts at once as the money that is left could pay for, if each cost its most."""
    settings, nightly, folder = context.settings, context.settings.nightly, context.folder
    never = {name for name, (resolved, _) in folder.memo().solved.items() if not resolved}
    done = {outcome.instance_id for outcome in outcomes_in(folder.teacher)}
    waiting = [task for task in training_tasks(settings) if task.instance_id in never - done]
    each = min(nightly.teacher_task_cost, nightly.teacher_cost)
    # The teacher gets no more steps than the policy, which could not imitate a longer run to its end.
    agent = AgentConfig(tries=1, redact=True, max_cost=each, max_steps=settings.agent.max_steps)
    model = named_model(nightly.teacher or "", prices=nightly.teacher_prices)
    config = Config(model=model, agent=agent, sandbox=settings.sandbox, environment=settings.environment)

    def spent() -> float:
        return sum(_cost(outcome, each) for outcome in outcomes_in(folder.teacher))

    async with context.time_limit("teach", "the teacher"):
        try:
            while waiting and (affordable := int((nightly.teacher_cost - spent()) / each + 1e-9)) > 0:
                file = write_lines(folder.work / "teacher-tasks.jsonl", waiting[:affordable])
                await run_attempts(context, "The teacher", config, file, 1, folder.teacher)
                del waiting[:affordable]
            if waiting:
                context.note(
                    f"`nightly.teacher_cost` left {len(waiting)} unsolved tasks without the teacher's attempt."
                )
        except DiskFullError:
            raise
        except CtxagentError as error:  # The night can do without its teacher.
            said = (
                str(error)
                .replace("--max-cost", "`nightly.teacher_cost`")
                .replace("model.prices", "nightly.teacher_prices")
            )
            context.note(f"The teacher stopped. {redact(said, model.secrets)}")
    attempts = len(outcomes_in(folder.teacher))
    return TeachResult(teacher_attempts=attempts, teacher_resolved=len(taught_tasks(folder)), teacher_cost=spent())


def taught_tasks(folder: NightFolder) -> set[str]:
    """Name the tasks that tonight's teacher resolved."""
    return {outcome.instance_id for outcome in outcomes_in(folder.teacher) if outcome.status == "resolved"}


def _cost(outcome: Outcome, most: float) -> float:
    """An attempt that failed before its cost was recorded is taken to have cost the most that it could."""
    return most if outcome.effort is None or outcome.effort.usage.cost is None else outcome.effort.usage.cost
