"""The small, model-written functions in `functions/`, laid out as repositories that `tasks make` can break."""

import ast
import keyword
import random
import sys
from dataclasses import dataclass
from pathlib import Path

from ctxagent.evals.tasks.splits import split_of
from ctxagent.store.pair import Split

FUNCTIONS_PER_REPOSITORY = 45  # pytest starts more slowly in a larger folder.
SHARE_WITH_NEIGHBOUR = 0.2


@dataclass(frozen=True)
class PracticeFunction:
    """`examples` are the asserts that follow it in its file."""

    name: str
    topic: str
    source: str
    examples: list[str]


def read_functions() -> dict[str, PracticeFunction]:
    functions: dict[str, PracticeFunction] = {}
    for file in sorted(Path(__file__).with_name("functions").glob("*.txt")):
        text = file.read_text("utf-8")
        examples: list[str] = []
        for node in ast.parse(text).body:
            source = ast.get_source_segment(text, node) or ""
            if isinstance(node, ast.FunctionDef):
                examples = []
                functions[node.name] = PracticeFunction(node.name, file.stem, source, examples)
            elif isinstance(node, ast.Assert):
                examples.append(source)
    return functions


def write_repositories(split: Split, folder: Path, most: int) -> dict[Path, int]:
    """Each repository and its number of tested functions. Nothing in one is of another split."""
    chance = random.Random(split)
    functions = [function for function in read_functions().values() if split_of(function.name) == split]
    chance.shuffle(functions)
    functions = functions[:most]
    sizes = {}
    for start in range(0, len(functions), FUNCTIONS_PER_REPOSITORY):
        repository = folder / f"{split}{start // FUNCTIONS_PER_REPOSITORY}"
        repository.mkdir(parents=True, exist_ok=True)
        taken: set[str] = set()
        for function in functions[start : start + FUNCTIONS_PER_REPOSITORY]:
            taken.add(module := _module_name(function, taken, chance))
            _write_module(repository, module, function, functions, chance)
        sizes[repository] = len(taken)
    return sizes


def _module_name(function: PracticeFunction, taken: set[str], chance: random.Random) -> str:
    unusable = taken | sys.stdlib_module_names | {*keyword.kwlist, "py", "pip", "test", "tests", "setup"}
    words = [word for word in (function.topic, *function.name.split("_")) if len(word) > 3 and word not in unusable]
    return chance.choice(words) if words else function.name


def _write_module(
    folder: Path, module: str, function: PracticeFunction, others: list[PracticeFunction], chance: random.Random
) -> None:
    """Some modules hold a sound function too, so that the policy must find the right one."""
    sources = [function.source]
    if chance.random() < SHARE_WITH_NEIGHBOUR:
        alike = [other for other in others if other.topic == function.topic and other is not function]
        sources += [other.source for other in chance.sample(alike, min(1, len(alike)))]
        chance.shuffle(sources)
    (folder / f"{module}.py").write_text("\n\n\n".join(sources) + "\n")
    checks = "".join(f"    {example}\n" for example in function.examples)
    test = f"from {module} import {function.name}\n\n\ndef test_{function.name}():\n{checks}"
    (folder / f"test_{module}.py").write_text(test)
