"""How pages put numbers, states and calls into words."""

import re
from collections.abc import Callable

from markupsafe import Markup

from ctxagent.agent.proof.statements import Tone
from ctxagent.common.text import counted, shortened
from ctxagent.store.trajectory import Check, CheckResult
from ctxagent.viewer.records import CallView

# Control characters, and those that reorder text, with which a patch could read as other than it runs.
_HIDDEN = re.compile("\r\n|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_CONTROL_PICTURES = 0x2400

_TONES = {
    "good": ("proven", "checked", "resolved", "promoted", "served", "valid", "finished"),
    "warn": ("unproven", "unfinished", "test_timeout", "infrastructure", "image_missing"),
    "bad": ("error", "damaged", "altered", "unresolved", "forged", "overfit", "patch_failed", "malformed"),
}
_CHECK_RESULTS: dict[CheckResult, tuple[Tone, str]] = {
    "passed": ("good", "passed"),
    "partial": ("warn", "ran in part"),
    "already_failing": ("warn", "failed before"),
    "failed": ("bad", "failed"),
    "unknown": ("warn", "unknown"),
}
_MEANINGS = {
    "no_evidence": "It changed the project's files and cited nothing.",
    "unknown_source": "It cited something that it had not been shown.",
    "quote_not_found": "What it cited is not in that source.",
    "stale": "It cited lines that had changed since.",
    "self_made": "It cited its own words.",
    "unseen_target": "It changed lines that it had never been shown.",
    "bad_proof": "Its proof was no command that passed after the last change.",
    "steps": "It reached the step limit.",
    "tokens": "It reached the token limit.",
    "cost": "It reached the cost limit.",
    "time": "It reached the time limit.",
    "window": "The conversation no longer fitted the model's window.",
    "repeating": "The model kept repeating itself.",
    "interrupted": "It was interrupted.",
}


def visible(text: str) -> str:
    def picture(found: re.Match[str]) -> str:
        code = ord(found[0][-1])
        return "\n" if code == ord("\n") else chr(_CONTROL_PICTURES + code) if code < 32 else f"<U+{code:04X}>"

    return _HIDDEN.sub(picture, text)


def percent(share: float) -> str:
    return f"{share:.1%}"


def points(share: float) -> str:
    return f"{share * 100:+.1f}".replace("-", "\N{MINUS SIGN}")


def figure(value: float) -> str:
    return (f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}").replace("-", "\N{MINUS SIGN}")


def compact(count: int) -> str:
    return f"{count / 1e6:.1f}M" if count >= 999_950 else f"{count / 1e3:.1f}k" if count >= 1000 else str(count)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 100:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def words(code: str) -> str:
    return code.replace("_", " ")


def tone(state: str) -> str:
    return next((name for name, states in _TONES.items() if state in states), "plain")


def meaning(code: str | None) -> str:
    """Explain a refusal's code, or a reason to stop."""
    return _MEANINGS.get(code or "", "")


def code_spans(text: str) -> Markup:
    """Set what stands between backticks as code. It is for ctxagent's own sentences."""
    parts = visible(text).split("`")
    return Markup("").join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in enumerate(parts))


def check_result(check: Check) -> tuple[Tone, str]:
    return ("warn", "fails now") if check.is_broken_proof else _CHECK_RESULTS[check.result]


def caption(call: CallView) -> str:
    """One line that tells a call from its neighbours."""
    given = call.arguments
    if call.tool == "issue":
        return call.image.name if call.image and not call.text else shortened(call.text.strip().partition("\n")[0], 160)
    if call.tool == "patch" and not given:
        return "The patch that this round began with"
    parts = [given[name] for name in ("command", "path") if name in given] or list(given.values())[:1]
    if "start" in given or "end" in given:
        parts.append(f"{given.get('start', '1')}\N{EN DASH}{given.get('end', '')}")
    return shortened(" ".join(" ".join(parts)[:1000].split()), 160)


FILTERS: tuple[Callable[..., object], ...] = (
    percent,
    points,
    figure,
    compact,
    duration,
    counted,
    words,
    tone,
    meaning,
    caption,
    code_spans,
    check_result,
)
