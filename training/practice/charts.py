"""Practice data for a tiny vision model: charts with large print, each drawn twice."""

from pathlib import Path

from ctxagent.agent.events import Listener, Notice
from ctxagent.store.home import state_dir
from ctxagent.store.leases import lease_temporary
from ctxagent.store.pair import Split
from ctxagent.training.image_pairs.rendering import Drawing, render
from ctxagent.training.pairs.saving import save_pairs

_KINDS = ("large-number", "large-bars")


async def practice_charts(pairs: int, split: Split, listener: Listener) -> Path:
    """A file of image pairs, made once. Each pair is also a question about its supporting image."""
    path = state_dir("practice", f"charts-{pairs}") / f"{split}.jsonl"
    if path.exists():
        return path

    def progress(_: str, done: int, total: int | None) -> None:
        listener(Notice(f"Drawing the practice charts, once: {done} of {total}", transient=True))

    work = lease_temporary()
    try:
        await save_pairs(render(Drawing(_KINDS, count=max(2, pairs), split=split), work.folder, progress), path)
    finally:
        work.discard()
    return path
