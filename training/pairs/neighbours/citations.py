"""The line that a fix replaces, which the agent should have cited, against a related line that it cited or saw."""

import keyword
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from random import Random

from ctxagent.agent.gate.quotes import read_output
from ctxagent.evals.importing.record import LoggedRun
from ctxagent.evals.tasks.making.functions import Function, last_line
from ctxagent.evals.tasks.making.mutations import mutations_of
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.neighbours.repository import Excerpt
from ctxagent.training.pairs.neighbours.twin import Twin, TwinOrigin
from ctxagent.training.pairs.runs.shortening import GAP

# The new line must be like the one that it replaces, and clearly less like any other, or nobody could tell.
_LEAST_LIKENESS, _LEAST_LEAD = 0.6, 0.15
_SHORTEST_LINE, _LONGEST_LINE = 12, 200
_LINES_AROUND = 12


def from_run(run: LoggedRun, origin: TwinOrigin, random: Random) -> Iterator[Twin]:
    """Yield twins whose wrong line the agent cited, or else quoted in its prose, or else saw nearby."""
    if run.resolved is False:
        return
    fix, prose = Fix.of_run(run), "\n".join(step.text for step in run.steps)
    outputs = "\n".join(action.output or "" for action in run.actions)
    removed = set(fix.lines("-"))
    cited = [line for line in _cited_lines(run) if line not in removed]
    for hunk in fix.hunks:
        old = [line[1:] for line in hunk.lines if line[0] != "+"]
        marks = "".join(line[0] for line in hunk.lines)
        for change in re.finditer(r"(?<!-)-\+", marks):
            index = change.start() - marks.count("+", 0, change.start())
            seen = [line for line in _related(old, index) if line in outputs and line not in removed]
            random.shuffle(seen)
            if old[index].strip() not in outputs:
                continue
            for wrong in [*cited, *sorted(seen, key=lambda line: line not in prose)]:
                lines = old if wrong in map(str.strip, old) else [*old, GAP, wrong]
                yield from _twin(origin, lines, index, hunk.lines[change.end() - 1][1:], wrong)


def from_function(excerpt: Excerpt, function: Function, random: Random) -> Iterator[Twin]:
    """Yield twins of the function with a bug of `tasks make` planted in it, whose fix is the real line."""
    mutations, first = mutations_of(function), function.node.body[0]
    docstring = excerpt.lines[first.lineno - 1 : last_line(first)] if function.has_docstring else []
    prose = {line.strip() for line in docstring}  # As the wrong line, it would be told from the right one at a glance.
    for mutation in random.sample(mutations, min(len(mutations), 8)):
        lines = mutation.applied_to(function.module.data).decode().split("\n")[:-1]
        changed = [index for index, (a, b) in enumerate(zip(lines, excerpt.lines, strict=False)) if a != b]
        if len(lines) != len(excerpt.lines) or len(changed) != 1:
            continue
        if related := [line for line in _related(lines, changed[0]) if line not in prose]:
            yield from _twin(excerpt.origin, lines, changed[0], excerpt.lines[changed[0]], random.choice(related))


def _twin(origin: TwinOrigin, lines: Sequence[str], index: int, new: str, wrong: str) -> Iterator[Twin]:
    texts, new = [line.strip() for line in lines], new.strip()
    right = texts[index]
    if new == right or not all(_SHORTEST_LINE <= len(line) <= _LONGEST_LINE for line in (right, wrong, new)):
        return
    likeness = SequenceMatcher(None, new, right).ratio()
    others = (SequenceMatcher(None, new, text[:_LONGEST_LINE]) for text in [*texts[:index], *texts[index + 1 :]])
    rival = likeness - _LEAST_LEAD
    if likeness >= _LEAST_LIKENESS and not any(o.quick_ratio() > rival and o.ratio() > rival for o in others):
        versions = f"Cited: {right}", f"Cited: {wrong}"
        yield Twin(
            origin,
            [*lines, versions[0]],
            len(lines),
            versions,
            f"A fix rewrites one line as `{new}`. Is that line the one cited?",
            ("Yes, the citation is on the faulty line.", "No, the citation is on another line."),
            (index, texts.index(wrong)),
        )


def _related(lines: Sequence[str], index: int) -> list[str]:
    """The lines of code near `index` that share a name with it."""
    near = [*lines[max(0, index - _LINES_AROUND) : index], *lines[index + 1 : index + 1 + _LINES_AROUND]]
    code = [text for line in near if re.match(r"(?!#|>>>|:\w|\.\.).*( = |\w\(|^return |:$)", text := line.strip())]
    return [text for text in code if _names(text) & _names(lines[index])]


def _cited_lines(run: LoggedRun) -> Iterator[str]:
    """Yield the cited lines of files. An error message is another kind of evidence, and may be as good."""
    outputs = {action.id: action.output or "" for action in run.actions}
    for citation in (each for action in run.actions if action.edits for each in action.citations):
        quote = (citation.quote or "").strip()
        if citation.verdict == "valid" and quote:
            shown = (line for line in read_output(outputs.get(citation.source, "")) if line.numbers)
            yield from (min(line.readings, key=len) for line in shown if quote in line.raw)


def _names(text: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w{2,}", text)) - {*keyword.kwlist, "self"}
