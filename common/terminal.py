"""A program's output as it reads on a terminal: without escapes, and with the last frame of whatever was redrawn."""

import re

# How far up the cursor can go, and the longest line that can still be drawn over.
_ROWS, _COLUMNS = 200, 1 << 16
_LONGEST_ESCAPE = 4200

_COLOUR = re.compile(r"\x1b\[[0-9;:]{0,64}m")
_CONTROL = re.compile(r"[\x07\x08\r\x0e\x0f\x1b]")
_STRING = r"[\]P_^X][^\x07\x1b\n]{0,4096}"  # A title, the address of a link, or the like.
_COMMAND = re.compile(
    rf"\x1b(?:\[(?P<arguments>[0-?]{{0,64}})[ -/]{{0,4}}(?P<verb>[@-~])|{_STRING}(?:\x07|\x1b\\)|[ -/]{{0,4}}[0-~])?"
    r"|[\x07\x08\r\n\x0e\x0f]"
)
_UNFINISHED = re.compile(rf"\x1b(?:\[[0-?]{{0,64}}[ -/]{{0,4}}|{_STRING}\x1b?|[ -/]{{0,4}})\Z")


def plain_text(text: str) -> str:
    """Return what a terminal would show of `text`."""
    terminal = Terminal()
    return terminal.write(text) + terminal.screen()


class Terminal:
    """Follows output as it arrives, in flat memory.

    It differs from a real one in two ways, both for the reader's sake. Text at the start of a line replaces the whole
    line, so that a short frame keeps no tail of a longer one. Clearing the screen erases nothing.
    """

    def __init__(self) -> None:
        self._rows = [""]
        self._row = self._column = 0
        self._unfinished = ""

    def write(self, text: str) -> str:
        """Take in more output, and return the text that has scrolled out of the cursor's reach."""
        text = self._unfinished + text
        cut = _UNFINISHED.search(text, max(0, len(text) - _LONGEST_ESCAPE))
        text, self._unfinished = (text[: cut.start()], cut[0]) if cut else (text, "")
        is_at_end = self._row == len(self._rows) - 1 and self._column == len(self._rows[-1])
        if is_at_end and not _CONTROL.search(simple := _COLOUR.sub("", text).replace("\r\n", "\n")):
            # The first of these may hold many lines. It is the next to scroll away.
            self._rows[-1:] = (self._rows[-1] + simple).rsplit("\n", _ROWS)
            self._row, self._column = len(self._rows) - 1, len(self._rows[-1])
        else:
            position = 0
            for command in _COMMAND.finditer(text):
                self._draw(text[position : command.start()])
                self._obey(command)
                position = command.end()
            self._draw(text[position:])
        return self._scroll()

    def screen(self) -> str:
        """Return the text that `write` has not returned yet."""
        return "\n".join(self._rows)

    def _draw(self, text: str) -> None:
        if text:
            line, start = self._rows[self._row] if self._column else "", self._column
            self._column += len(text)
            self._rows[self._row] = line[:start].ljust(start) + text + line[self._column :]

    def _obey(self, command: re.Match[str]) -> None:
        verb, digits = command["verb"], (command["arguments"] or "").partition(";")[0]
        number = min(int(digits), _ROWS) if digits.isdecimal() else 0
        steps, line = max(number, 1), self._rows[self._row]
        if command[0] == "\n" or (verb in ("H", "f") and line):
            self._row, self._column = self._row + 1, 0
            self._rows += [""] if self._row == len(self._rows) else []
        elif command[0] == "\r":
            self._column = 0
        elif command[0] == "\b" or verb == "D":
            self._column = max(0, self._column - steps)
        elif verb in ("C", "G"):
            self._column = self._column + steps if verb == "C" else steps - 1
        elif verb in ("A", "F", "B", "E"):
            self._row = max(0, min(self._row + (-steps if verb in "AF" else steps), len(self._rows) - 1))
            self._column = 0 if verb in "EF" else self._column
        elif verb == "K":
            self._rows[self._row] = {0: line[: self._column], 1: " " * self._column + line[self._column :]}.get(
                number, ""
            )
        elif verb == "J" and not number:
            self._rows[self._row :] = [line[: self._column]]

    def _scroll(self) -> str:
        count = min(max(0, len(self._rows) - _ROWS), self._row)
        gone = "".join(f"{row}\n" for row in self._rows[:count])
        del self._rows[:count]
        self._row -= count
        if self._column > _COLUMNS or len(self._rows) > 2 * _ROWS or sum(map(len, self._rows)) > 8 * _COLUMNS:
            gone, self._rows, self._row, self._column = gone + self.screen(), [""], 0, 0
        return gone
