"""The tools as they answered in the release that wrote format 1, so that its runs can be replayed word for word.

Its replies kept a terminal's escapes and had no diff or instructions. It ignored the arguments that came later, read
every file as UTF-8 or Latin-1, and let no line change that had not been shown whole.
"""

from dataclasses import replace

from ctxagent.agent.gate.gate import Review
from ctxagent.agent.gate.roles import Proposal
from ctxagent.agent.tools import text_files
from ctxagent.agent.tools.arguments import Action, Edit, ToolError, parse_action
from ctxagent.agent.tools.text_files import LONGEST_LINE_SHOWN, Replaced
from ctxagent.agent.tools.toolbox import Toolbox
from ctxagent.sandbox.line_diff import encoding_of, nearest_text, split_lines
from ctxagent.sandbox.workspace import CommandResult
from ctxagent.store.trajectory import ToolCall


class Format1Toolbox(Toolbox):
    def _parse(self, call: ToolCall) -> Action:
        return parse_action(call, self.offered, basic=True)

    async def _run(self, command: str, timeout: float) -> tuple[CommandResult, list[str]]:
        return await self.workspace.run(command, timeout=timeout, max_output=self.max_output, raw=True), []

    def _judge(self, proposal: Proposal) -> Review:
        return self.gate.review(replace(proposal, by_first_rules=True))

    def _diff(self, review: Review) -> list[str]:
        return []

    def _corruption(self, review: Review, command: str) -> str | None:
        return None

    def _lines(
        self, data: bytes, start: int | None, end: int | None, max_chars: int, place: tuple[int, int] | None
    ) -> tuple[str, str]:
        if b"\0" in data[:8000]:
            raise ToolError("This is a binary file. Inspect it with `bash`.")
        lines = split_lines(data.decode(encoding_of(data)).removeprefix("\ufeff"))
        return text_files.listing(lines, start, end, max_chars, lambda line, _: _start_of(line))

    def _shows_edited(self, data: bytes) -> bool:
        return b"\0" not in data[:8000]

    def _edited(self, data: bytes, action: Edit) -> Replaced:
        if not action.old:
            return Replaced(action.new.encode(), range(0), range(0))
        encoding = encoding_of(data)
        text, pattern = data.decode(encoding), text_files.pattern_of(action.old)
        if not (found := pattern.search(text)):
            nearest = nearest_text(action.old, text.replace("\r\n", "\n").split("\n"))
            hint = f" The nearest text is:\n{nearest}" if nearest else " `view` the file first."
            raise ToolError(f"`old` is not in the file. It must match exactly, indentation included.{hint}")
        start = text.count("\n", 0, found.start())
        if again := text_files.next_match(pattern, found):
            second = text.count("\n", 0, again.start()) + 1
            where = f"at lines {start + 1} and {second}"
            raise ToolError(f"`old` occurs more than once, {where}. Include more of the lines around.")
        new = text_files.with_line_ends_at(found, action.new)
        try:
            edited = (text[: found.start()] + new + text[found.end() :]).encode(encoding)
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            raise ToolError(f"The file is not UTF-8 and cannot hold {character!r}. Write it as an escape.") from None
        if edited == data:
            raise ToolError("`new` is the same as `old`, so nothing would change.")
        return Replaced(edited, text_files.lines_from(start, action.old), text_files.lines_from(start, new))


def _start_of(line: str) -> str:
    rest = len(line) - LONGEST_LINE_SHOWN
    return f"{line[:LONGEST_LINE_SHOWN]} [... {rest:,} characters left out ...]" if rest > 0 else line
