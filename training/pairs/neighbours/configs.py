"""A real configuration file and a copy of it, with one line that says which of the two is generated from the other."""

import posixpath
import re
from collections.abc import Iterator
from random import Random

from ctxagent.training.pairs.neighbours.repository import ConfigFile
from ctxagent.training.pairs.neighbours.twin import Twin

_SETTING = re.compile(r"\s*(?P<key>[A-Za-z][\w.-]{2,})(?: *= *|: +)(?![\[({|>\s]|\"\"\"|''').{0,50}[^\s,\\(\[{]")
_FOLDERS = ("ci", "conf", "deploy", "etc", "ops", "pkg", "site", "tools")
_LINES_AROUND = 15
# Half name the source first and half the copy, so that order alone tells nothing.
_RULES = (
    ("sync.sh", "cp {source} {copy}"),
    ("sync.sh", "envsubst < {source} > {copy}"),
    ("sync.sh", "render --from {source} --to {copy}"),
    ("tasks.py", "shutil.copy('{source}', '{copy}')"),
    ("NOTES", "Each build copies {source} over {copy}."),
    ("Makefile", "{copy}: {source} ; cp $< $@"),
    ("sync.sh", "render --output {copy} --input {source}"),
    ("tasks.py", "generate(target='{copy}', template='{source}')"),
    ("NOTES", "{copy} is generated from {source}."),
    ("NOTES", "Edits to {copy} are lost when it is rebuilt from {source}."),
)


def from_file(file: ConfigFile, random: Random) -> Iterator[Twin]:
    """Yield a twin for each setting. The real file is the source in one version, and the copy in the other."""
    lines = file.text.split("\n")
    settings = {found["key"]: number for number, line in enumerate(lines) if (found := _SETTING.fullmatch(line))}
    for key, number in random.sample(sorted(settings.items()), len(settings)):
        name = posixpath.basename(file.path)
        other = random.choice([f"{folder}/{name}" for folder in _FOLDERS if f"{folder}/{name}" != file.path])
        paths = random.sample([file.path if "/" in file.path else f"./{file.path}", other], 2)
        holder, rule = random.choice(_RULES)
        versions = rule.format(source=paths[0], copy=paths[1]), rule.format(source=paths[1], copy=paths[0])
        start = max(0, number - _LINES_AROUND)
        part = lines[start : number + _LINES_AROUND]
        shown = [f"# {holder}", versions[0], f"# {paths[0]} and {paths[1]} both hold:", *part]
        query = f"Which file must be edited to change `{key}` for good?"
        yield Twin(file.origin, shown, 1, versions, query, (paths[0], paths[1]), (0, 2, 3 + number - start))
