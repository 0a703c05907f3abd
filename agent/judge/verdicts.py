"""Reading a verdict, and keeping the judged text from supplying one.

Whatever could be read as a verdict gets other brackets before the judge sees it, so a quotation of it is no verdict.
A verdict counts only as the last words of a reply that ended by itself.
"""

import re

LETTERS = "ABCD"

_VERDICT = (
    r"\[\[[ \t]{0,4}(?P<order>[A-D](?:[ \t]{0,4}>[ \t]{0,4}[A-D]){0,3})[ \t]{0,4}\]\]"
    r"|\[[ \t]{0,4}(?i:score)[ \t]{0,4}:[ \t]{0,4}(?P<score>[0-9]{1,2}(?:\.[0-9]{1,2})?)(?: ?/ ?10)?[ \t]{0,4}\]"
)
_ANYWHERE = re.compile(_VERDICT)
_LAST = re.compile(rf"(?:{_VERDICT})[*_. \t]{{0,8}}\Z")
_LABEL = re.compile(r"[#*_ \t]*(?:\[?(?:final )?(?:verdict|ranking|answer|score)\]?)?[:*_ \t]*", re.IGNORECASE)
# But not `list[Task]`.
_SECTION = re.compile(r"(?:(?<!\w)|(?=\[\w+ ))\[((?:End of )?(?:Task|Answer(?: [A-D])?|Reference))\]")
_CONTROL_TOKEN = re.compile(
    r"<(?=[|\uff5c][^<>\s]{1,60}>|[^<>\s]{1,60}\|>|/?(?:s|bos|eos|think|(?:start|end)_of_turn)>)"
    r"|\[(?=/?(?:INST|SYSTEM_PROMPT)\])"
)
_LONGEST_LINE_READ = 2000


def defused(text: str) -> str:
    """Disarm verdicts, and the marks that open and close the prompt's sections."""
    text = _ANYWHERE.sub(lambda found: f"⟦{found[0].strip('[]')}⟧", text)
    return _SECTION.sub(r"⟦\1⟧", text)


def imitates_verdict(text: str) -> bool:
    return bool(_ANYWHERE.search(text))


def without_control_tokens(text: str) -> str:
    """Break up the usual control tokens with a zero-width space, for a chat route, where the server tokenises."""
    return _CONTROL_TOKEN.sub("\\g<0>\u200b", text)


def read_score(reply: str, *, alone: bool = False) -> float | None:
    found = _verdict(reply, alone)
    return float(found["score"]) if found and found["score"] and float(found["score"]) <= 10 else None


def read_order(reply: str, count: int, *, alone: bool = False) -> list[int] | None:
    """Read the places as shown, best first. Of two answers, naming the better is enough."""
    found = _verdict(reply, alone)
    order = [LETTERS.index(letter.strip()) for letter in found["order"].split(">")] if found and found["order"] else []
    if count == 2 and order in ([0], [1]):
        order.append(1 - order[0])
    return order if sorted(order) == list(range(count)) else None


def _verdict(reply: str, alone: bool) -> re.Match[str] | None:
    """Find the verdict that ends a reply.

    If the judged text imitated a verdict, the judge may have restored it, so its own must then stand `alone`.
    """
    earlier, _, line = reply.rstrip().rpartition("\n")
    line = line[-_LONGEST_LINE_READ:]
    found = _LAST.search(line)
    if not found or reply.rfind("<think>") > reply.rfind("</think>"):
        return None
    before = line[: found.start()]
    is_quoted = before.lstrip().startswith(">") or before.count("`") % 2 or earlier.count("```") % 2
    is_one_of_several = any(other[0] not in found[0] for other in _ANYWHERE.finditer(before))
    return None if is_quoted or is_one_of_several or (alone and not _LABEL.fullmatch(before)) else found
