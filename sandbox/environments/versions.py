"""Which version of a toolchain a project asks for, from its version files or a range in its manifest."""

import re
from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion

from ctxagent.sandbox.environments.tree import Tree, join, strings, table
from ctxagent.sandbox.files import parents

_NUMBERS = re.compile(r"\d+(\.\d+){0,2}")
_COMPARISON = re.compile(r"(\^|~=|~|[<>]=?|={1,3}|!=)?\s*v?(\d[\w.*+!-]*|[*xX])")
_NODE_CODE_NAMES = {"gallium": "16", "hydrogen": "18", "iron": "20", "jod": "22", "krypton": "24"}


@dataclass(frozen=True)
class WantedVersion:
    text: str
    """The first numbers of a version, as in "3.12", a range as in "^20 || >=22", or a name such as "nightly"."""
    source: str

    @property
    def is_pinned(self) -> bool:
        return _NUMBERS.fullmatch(self.text) is not None

    def allows(self, version: str) -> bool:
        if self.is_pinned:
            return f"{version}.".startswith(f"{self.text}.")
        if self.text[:1].isalpha():
            return version == self.text
        try:
            return any(SpecifierSet(specifier(part)).contains(version) for part in self.text.split("||"))
        except (InvalidSpecifier, InvalidVersion):
            return False

    def loosened(self) -> "WantedVersion":
        """The same release series, whatever the last number of three."""
        return WantedVersion(".".join(self.text.split(".")[:2]), self.source) if self.is_pinned else self


def from_version_files(tree: Tree, folder: str, tools: tuple[str, ...], *files: str) -> WantedVersion | None:
    """Read the nearest of `files`, or the entry for one of the `tools` in the files of asdf and mise."""
    for place in dict.fromkeys([folder, *parents(folder), ""]):
        said = {name: re.sub(r"#.*", "", tree.text(join(place, name))).split()[:1] for name in files}
        lines = tree.text(join(place, ".tool-versions"))
        said[".tool-versions"] = re.findall(rf"(?m)^(?:{'|'.join(tools)})\s+(\S+)", lines)
        for name in ("mise.toml", ".mise.toml"):
            entries = [table(tree.toml(join(place, name)), "tools").get(tool) for tool in tools]
            said[name] = strings([*entries, *(table(entry).get("version") for entry in entries)])
        for name, words in said.items():
            word = words[0].lower().removeprefix("cpython-").removeprefix("v") if words else ""
            word = _NODE_CODE_NAMES.get(word.removeprefix("lts/"), word)
            if _NUMBERS.fullmatch(word):
                return WantedVersion(word, join(place, name))
    return None


def specifier(constraint: str) -> str:
    """Turn one range in npm's or Poetry's notation into Python's, as in "^1.2" into ">=1.2,<2"."""
    constraint = re.sub(r"(\S+)\s+-\s+(\S+)", r">=\1 <=\2", constraint)
    parts = []
    for operator, version in _COMPARISON.findall(constraint):
        exact = re.sub(r"(^|\.)[*xX].*", "", version)
        numbers = [int(number) for number in re.findall(r"\d+", (_NUMBERS.match(exact) or [""])[0])]
        if not numbers:
            continue
        if operator in ("^", "~"):
            first_nonzero = next((index for index, number in enumerate(numbers) if number), len(numbers) - 1)
            kept = first_nonzero if operator == "^" else min(1, len(numbers) - 1)
            parts += [f">={exact}", "<" + ".".join(map(str, [*numbers[:kept], numbers[kept] + 1]))]
        elif operator in ("", "=", "==", "!="):
            parts.append(f"{'!=' if operator == '!=' else '=='}{exact}{'' if exact == version else '.*'}")
        else:
            parts.append(operator + exact)
    return ",".join(parts)
