"""The attempts side by side, for a terminal or a pull request. No cell holds text that a model wrote."""

from collections.abc import Iterator

from ctxagent.store.contest import Contest

HEADINGS = ["Attempt", "Status", "Steps", "Fix", "Proofs passed", "Judge"]


def standings(contest: Contest) -> Iterator[list[str]]:
    scores = contest.judge.scores if contest.judge else {}
    mark = " leads" if contest.decided_by == "interrupted" else " won"
    for entry in contest.entries:
        faced = len(entry.passes + entry.fails + entry.not_run)
        failed = f" (not {', '.join(map(str, entry.fails))})" if entry.fails else ""
        failed += f" ({len(entry.not_run)} not run)" if entry.not_run else ""
        yield [
            f"{entry.attempt}{mark * (entry.attempt == contest.winner and entry.fix is not None)}",
            entry.status,
            str(entry.steps),
            "" if entry.fix is None else "own" if entry.fix == entry.attempt else f"as {entry.fix}",
            f"{len(entry.passes)} of {faced}{failed}" if faced else "",
            f"{scores[entry.attempt]:.3g}" if entry.attempt in scores else "",
        ]
