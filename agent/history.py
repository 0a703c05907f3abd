"""The conversation. It only grows, so that a server's prefix cache holds, until one fold makes room again."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ctxagent.agent.tools.specs import ToolSpec
from ctxagent.common.records import updated
from ctxagent.common.tokens import CHARS_PER_TOKEN
from ctxagent.store.trajectory import Briefing, Fold, Image, Reply, Step

FOLD_AT = 0.8

_FOLDED = "(Folded away to make room. It can no longer be cited: look again if you need it.)"
_IMAGE_CHARS = 5000


@dataclass
class History:
    """All that the model is sent for its next turn.

    `brief` marks a model that needs very short prompts, and one that was trained on the actions needs no `examples`.
    `draw` tells apart episodes that share a seed.
    `images` are the issue's. They stand with the task, and are never folded.
    A `temperature` takes the place of the configured one. The steps up to the number `stale_until` were made before
    the last fold.
    """

    system: str
    task: str
    tools: list[ToolSpec]
    brief: bool = False
    examples: bool = True
    example_path: str = "README.md"
    draw: int = 0
    temperature: float | None = None
    steps: list[Step] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    stale_until: int = 0
    _tokens: int = 0

    @property
    def has_images(self) -> bool:
        return bool(self.images) or any(reply.image for step in self.steps for reply in step.replies)

    def task_parts(self, sees_images: bool) -> list[str | Image]:
        """The first user message. A model that sees no images gets one string, which says what it is missing."""
        labelled = list(zip(image_ids(len(self.images)), self.images, strict=True))
        if not sees_images:
            return ["\n\n".join([self.task, *(image_left_out(source) for source, _ in labelled)])]
        parts: list[str | Image] = [self.task]
        for source, image in labelled:
            name = f"{image.name}, " if image.name else ""
            parts += [f"\n\nThe image of [{source}], {name}{image.width} by {image.height} pixels:", image]
        return parts

    def add(self, step: Step) -> None:
        """Append a step, and bring the count of tokens up to date."""
        self.steps.append(step)
        # The server's own count where it gives one, and an estimate for what has come since.
        if counted := step.turn.usage.total_tokens:
            self._tokens = counted + sum(map(_reply_size, step.replies)) // CHARS_PER_TOKEN
        else:
            self._tokens = self.size() // CHARS_PER_TOKEN

    def is_near(self, window: int | None) -> bool:
        return window is not None and self._tokens > FOLD_AT * window

    def plan_fold(self) -> Fold | None:
        """Halve the steps' size: fold the oldest replies, then drop the oldest steps. None if nothing can go."""
        excess = sum(map(_step_size, self.steps)) // 2
        earlier = self.steps[:-1]
        folded, dropped = [], []
        for reply in (reply for step in earlier for reply in step.replies):
            if excess > 0 and _saving(reply):
                folded.append(reply.id)
                excess -= _saving(reply)
        # The model has not read the last step's replies yet, so they go last.
        for step in earlier:
            if excess > sum(map(_step_size, self.steps)) // 4:
                dropped.append(step.number)
                folded += [reply.id for reply in step.replies if reply.id not in folded]
                excess -= _step_size(step) - sum(map(_saving, step.replies))
        if not folded and not dropped and self.steps:
            folded = [reply.id for reply in self.steps[-1].replies if _saving(reply)]
        return Fold(folded=folded, dropped=dropped) if folded or dropped else None

    def fold(self, fold: Fold) -> None:
        def shrunk(reply: Reply) -> Reply:
            return updated(reply, text=f"[{reply.id}] {_FOLDED}", image=None) if reply.id in fold.folded else reply

        self.stale_until = self.steps[-1].number if self.steps else 0
        kept = [step for step in self.steps if step.number not in fold.dropped]
        self.steps = [updated(step, replies=list(map(shrunk, step.replies))) for step in kept]
        self._tokens = 0

    def replay(self, events: Iterable[Briefing | Step | Fold]) -> None:
        """Take in the stored events of a run that is being resumed."""
        for event in events:
            if isinstance(event, Step):
                self.add(event)
            elif isinstance(event, Fold):
                self.fold(event)

    def forget_model_state(self) -> None:
        """Drop token ids and signed reasoning, which mean nothing to another model."""
        for index, step in enumerate(self.steps):
            turn = updated(step.turn, tokens=None, native=None)
            self.steps[index] = updated(step, turn=turn)

    def size(self) -> int:
        """Count the conversation's characters."""
        return len(self.system) + len(self.task) + _IMAGE_CHARS * len(self.images) + sum(map(_step_size, self.steps))


def image_ids(count: int) -> list[str]:
    """What the issue's images are cited as."""
    return ["issue", *(f"issue.{number}" for number in range(2, count + 1))][:count]


def image_left_out(source: str) -> str:
    return f"The image of {source} was left out: this model cannot be shown images."


def _reply_size(reply: Reply) -> int:
    return len(reply.text) + (_IMAGE_CHARS if reply.image else 0)


def _saving(reply: Reply) -> int:
    return max(0, _reply_size(reply) - len(f"[{reply.id}] {_FOLDED}"))


def _step_size(step: Step) -> int:
    calls = sum(len(call.arguments) for call in step.turn.calls) if step.turn.form == "tools" else 0
    return len(step.turn.text) + calls + sum(map(_reply_size, step.replies)) + len(step.note or "")
