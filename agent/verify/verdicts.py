"""How a recorded verdict differs from the replay's. What a time budget decides may differ on another machine."""

from collections.abc import Iterator

from ctxagent.agent.verify.experiment import Output
from ctxagent.agent.verify.report import Kind, Remark
from ctxagent.store.trajectory import Check, PatchVerdict


def compare_verdicts(where: str, old: PatchVerdict | None, new: PatchVerdict | None) -> Iterator[Remark | Output]:
    if old == new:
        return
    old, new = old or PatchVerdict(), new or PatchVerdict()

    def remark(kind: Kind, message: str, recorded: list[str], replayed: list[str]) -> Iterator[Remark]:
        if recorded != replayed:
            yield Remark(kind=kind, where=where, message=message, recorded=recorded, replayed=replayed)

    for name, label in (("regressions", "regressions"), ("changed_tests", "changed tests")):
        recorded, replayed = sorted(getattr(old, name)), sorted(getattr(new, name))
        yield from remark("unconfirmed", f"The {label} are not the recorded ones.", recorded, replayed)
    hunks = [[f"{hunk.path}:{hunk.line} {hunk.support}" for hunk in verdict.hunks] for verdict in (old, new)]
    for number, pair in enumerate(zip(old.hunks, new.hunks, strict=False)):
        is_same_place = len({(hunk.path, hunk.line, hunk.support in ("test", "settings")) for hunk in pair}) == 1
        if is_same_place and any(hunk.support == "untried" for hunk in pair):
            hunks[0][number] = hunks[1][number]
    yield from remark("unconfirmed", "The proof does not need the recorded hunks.", *hunks)
    commands = [[f"{check.kind}: {check.command}" for check in verdict.checks] for verdict in (old, new)]
    yield from remark("unconfirmed", "The checks are not the recorded ones.", *commands)
    for then, now in zip(old.checks, new.checks, strict=False):
        is_cut_short = any("budget" in (check.not_run or "") and check.tests_run for check in (then, now))
        kind: Kind = "varies" if is_cut_short or now.flaky else "differs" if then.flaky else "unconfirmed"
        yield from remark(kind, "A check does not go as recorded.", _facts(then), _facts(now))
        yield Output(where, f"The output of `{then.command}`", then.output, now.output)


def _facts(check: Check) -> list[str]:
    fields = check.model_dump(exclude={"kind", "command", "output"}, exclude_defaults=True)
    return [f"{name}: {sorted(value) if isinstance(value, list) else value}" for name, value in fields.items()]
