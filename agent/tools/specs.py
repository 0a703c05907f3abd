"""The tools as the model is told of them."""

from dataclasses import dataclass
from typing import Any

EXTRA_ARGUMENTS = ("timeout", "column", "replace_all")
"""The arguments that the first release lacked. The policies that were trained on the bare prompt do not know them."""


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    properties: dict[str, dict[str, Any]]
    required: tuple[str, ...]

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "object", "properties": self.properties, "required": list(self.required)}


def _string(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


_TERSE_DESCRIPTIONS = {"bash": "Run a command.", "view": "Show a file.", "edit": "Replace text.", "submit": "Finish."}
_PROOF = _string("The id of a `bash` reply whose command fails on the bug and passes now.")
_EVIDENCE = {
    "type": "array",
    "description": "What shows that this change is needed.",
    "items": {
        "type": "object",
        "properties": {
            "source": _string("A reply's id, such as o3, or `issue`."),
            "quote": _string("Text copied exactly from that source."),
            "region": {
                "type": "array",
                "items": {"type": "number"},
                "description": "For an image, in place of a quote: [x0, y0, x1, y1] in pixels.",
            },
        },
        "required": ["source"],
    },
}


def tool_specs(
    *, evidence: bool, bash_only: bool = False, proof: bool = True, basic: bool = False, terse: bool = False
) -> list[ToolSpec]:
    """Describe the tools. `basic` ones lack the `EXTRA_ARGUMENTS`, and `terse` ones explain no argument."""
    cited = {"evidence": _EVIDENCE} if evidence else {}
    when_to_cite = " Give `evidence` only if it changes the project." if evidence else ""
    specs = [
        ToolSpec(
            "bash",
            f"Run a command in a new shell at /testbed.{when_to_cite}",
            {
                "command": _string("The command."),
                "timeout": {
                    "type": "integer",
                    "description": "Seconds, for a command that needs more than the usual limit.",
                },
                **cited,
            },
            ("command",),
        ),
        ToolSpec(
            "view",
            "Show a file with line numbers, a folder's entries, or an image.",
            {
                "path": _string("Absolute, or relative to /testbed."),
                "start": {"type": "integer", "description": "The first line to show, from 1."},
                "end": {"type": "integer", "description": "The last line to show."},
                "column": {"type": "integer", "description": "For a long line: show line `start` from this character."},
            },
            ("path",),
        ),
        ToolSpec(
            "edit",
            "Replace text in a file, or create a file.",
            {
                "path": _string("Absolute, or relative to /testbed."),
                "old": _string("Text that occurs exactly once in the file. Empty to create the file."),
                "new": _string("The text to put in its place."),
                "replace_all": {"type": "boolean", "description": "If true, `old` is replaced wherever it occurs."},
                **cited,
            },
            ("path", "old", "new", *cited),
        ),
        ToolSpec(
            "submit",
            "Finish, and hand in the patch.",
            {"summary": _string("The cause and the fix, in a sentence or two."), "proof": _PROOF}
            if proof
            else {"summary": _string("What was changed and why, in a sentence or two.")},
            ("summary", "proof") if evidence and proof else ("summary",),
        ),
    ]
    for spec in specs if basic else ():
        for name in EXTRA_ARGUMENTS:
            spec.properties.pop(name, None)
    return [_terse(spec) if terse else spec for spec in specs if spec.name in ("bash", "submit") or not bash_only]


def _terse(spec: ToolSpec) -> ToolSpec:
    types = {name: {"type": each["type"]} for name, each in spec.properties.items()}
    return ToolSpec(spec.name, _TERSE_DESCRIPTIONS[spec.name], types, spec.required)
