"""What can be told about a shell command by reading it. These are hints for the gate and never a security boundary."""

import posixpath
import re
import shlex

_HEREDOC = re.compile(r"""(<<-?[ \t]*\\?(['"]?)(\w+)\2)([^\n]*)\n.*?^\t*\3$""", re.DOTALL | re.MULTILINE)
_TOKEN = re.compile(
    r"""#[^\n]*|((?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[<>]&|&>|[^\s'"\\;&|()`])+)|([;&|()`\n])""", re.DOTALL
)
_PREAMBLE = re.compile(r"\w+=.*|!|\{|\}|\$|if|then|elif|else|fi|do|done|while|until|time|exec", re.S)
_WORD = re.compile(r"[^\s'\"`=(),;|&<>:{}\\]+")
_QUOTED = re.compile(r"'([^'\n]+)'|\"([^\"\n]+)\"")
_INTERPRETER = re.compile(r"python[\d.]*|node|tsx|ts-node|deno|bun|(ba|z|da)?sh|source|ruby|perl|php|lua|Rscript")
_TYPED_INTO = re.compile(r"""(?:>|\btee(?: -a)? )\s*['"]?([^\s'";|&<>]+)""")


def simple_commands(command: str) -> list[list[str]]:
    """Split a command line into each program's words. `X=1 grep "b c" | wc` gives `[["grep", "b c"], ["wc"]]`."""
    commands: list[list[str]] = [[]]
    for word, separator in _TOKEN.findall(_HEREDOC.sub(r"\1\4", command).replace("\\\n", " ")):
        if separator:
            commands.append([])
        elif word and (commands[-1] or not _PREAMBLE.fullmatch(word)):
            commands[-1].append("".join(shlex.split(word)) if re.search(r"""['"\\]""", word) else word)
    return [words for words in commands if words]


def words(text: str) -> set[str]:
    """Everything that could be a path, also inside quotes and scripts."""
    unescaped = re.findall(r"(?:\S*\\ )+\S*", text) if "\\ " in text else []
    quoted = [single or double for single, double in _QUOTED.findall(text)]
    return {*_WORD.findall(text), *quoted, *(word.replace("\\ ", " ") for word in unescaped)}


def file_names(text: str) -> set[str]:
    return {posixpath.basename(word.rstrip("/")) for word in words(text)}


def typed_files(command: str) -> set[str]:
    """The names of files that the command fills with text of its own, as opposed to a program's output."""
    if not re.search(r"<<|\b(echo|printf)\b", command):
        return set()
    return {posixpath.basename(target) for target in _TYPED_INTO.findall(command)}


def scripts_run(command: str) -> set[str]:
    """The names of the files that a command line runs as programs, or hands to an interpreter or a test runner."""
    names = set()
    for words in simple_commands(command):
        names.add(words[0])
        for index, word in enumerate(words):
            if _INTERPRETER.fullmatch(posixpath.basename(word)):
                arguments = words[index + 1 :]
                script = next((argument for argument in arguments if not argument.startswith("-")), "")
                names.add(f"{script.rpartition('.')[2]}.py" if "-m" in arguments[:2] else script)
            elif word in ("pytest", "unittest"):
                for argument in words[index + 1 :]:
                    names |= {argument.partition("::")[0], *(f"{part}.py" for part in argument.split("."))}
    return {posixpath.basename(name) for name in names}
