"""The command that runs a Node project's tests: its `test` script, without the steps that lint, audit or watch."""

import re
from dataclasses import dataclass, field

from ctxagent.sandbox.environments.node_manager import DEPENDENCY_FIELDS
from ctxagent.sandbox.environments.tree import Table, Tree, join, table

SOURCES = (".js", ".mjs", ".cjs", ".jsx", ".ts", ".mts", ".cts", ".tsx", ".vue", ".svelte")
TEST_FILE = re.compile(r"(\.(test|spec)|(^|/)(tests?|__tests__)(/.*)?)\.[cm]?[jt]sx?$")

_CALLS_SCRIPT = re.compile(r"(?:npm|pnpm|yarn)(?: (?:run(?:-script)?|-s|--silent))* ([\w:.-]+)")
_IS_NO_TEST = re.compile(
    r"((npx|pnpm|yarn) (exec )?)?(eslint|prettier|xo|standard|semistandard|biome|oxlint|tslint|jshint|stylelint|tsd"
    r"|flow|knip|publint|attw|size-limit|eclint|evalmd|aud|(tsc|tsgo|vue-tsc) .*--noEmit)\b.*|.*\baudit\b.*"
)
_IS_NO_TEST_SCRIPT = re.compile(r"((test|check):)?(lint|format|prettier|types?|typecheck|type-check|size|flow)(:.*)?")
_WATCH_OPTION = re.compile(r" --watch(All)?(=true)?(?!\S)|(?<=vitest) (watch|dev)\b")
_WATCHES_UNASKED = re.compile(r"\bvitest(?!.* (--)?run\b)|(react-scripts|craco) test")
_RUNNERS = {"vitest": "vitest run", "jest": "jest", "mocha": "mocha", "ava": "ava"}
_NO_TEST = "ctxagent-selects-no-test"
_ONLY_COLLECT = {
    "vitest": f"--run --passWithNoTests --coverage.enabled=false -t {_NO_TEST}",
    "jest": f"--passWithNoTests --coverage=false -t {_NO_TEST}",
    "mocha": f"--grep {_NO_TEST}",
}
_LOOK_UP = (
    "for (const name of process.argv.slice(1).filter((n) => !require(`module`).builtinModules.includes(n))) "
    "if (module.paths.some((p) => fs.existsSync(`${p}/${name}`))) console.log(`found ${name}`); "
    'else { console.log(`Cannot find module "${name}"`); process.exitCode = 1 }'
)
_VARIABLES = re.compile(r"(\w+=\S* )*")
_IMPORT = re.compile(r"""(?:from |import |require\()["']([^"'\n]+)["']""")
_OUTPUT_FOLDERS = ("dist", "build", "lib", "out", "esm", "cjs")
MOST_FILES_READ = 50
MOST_CHARACTERS_READ = 5000


@dataclass
class Tests:
    commands: list[tuple[str, str]] = field(default_factory=list)
    """Each with the folder that it starts in."""
    collect: list[tuple[str, str]] = field(default_factory=list)
    would_watch: bool = False
    """Whether a runner waits for changes unless the variable CI is set."""


def find_tests(tree: Tree, folder: str, manager: str, members: list[str]) -> Tests:
    """The project's own test command, or else those of its members."""
    tests = Tests()
    declared = {name for place in (folder, *members) for name in _dependencies(tree, place)}
    # Members import each other by name, which leads to their build output.
    used = [member for member in members if tree.json(join(member, "package.json")).get("name") in declared]
    builds = [member for member in used if built_folders(tree, member)]
    for place in (folder, *members):
        scripts = table(tree.json(join(place, "package.json")), "scripts")
        steps = _test_steps(
            tree, place, scripts, manager, declared, is_root_of_members=bool(members) and place == folder
        )
        if not steps:
            continue
        text = " && ".join(_expanded(step, scripts) for step in steps)
        build = []
        if not re.search(r"\b(build|tsc)\b", text):
            build = [_build_member(manager, member, tree) for member in builds if member != place]
            build += [f"{manager} run build"] if _imports_built_output(tree, place) else []
        tests.commands.append((place, " && ".join(build + steps)))
        tests.collect += [] if build else _collection(tree, place, text, manager, declared)
        tests.would_watch |= bool(_WATCHES_UNASKED.search(text))
        if place == folder:
            break
    return tests


def built_folders(tree: Tree, folder: str) -> list[str]:
    """The folders that a package's entry points lie in, and that only its `build` script makes."""
    manifest = tree.json(join(folder, "package.json"))
    entries = str([manifest.get(key) for key in ("main", "module", "exports", "bin")])
    named = [name for name in _OUTPUT_FOLDERS if re.search(rf"'(\./)?{name}[/']", entries)]
    return [name for name in named if "build" in table(manifest, "scripts") and not tree.under(join(folder, name))]


def _test_files(tree: Tree, folder: str) -> list[str]:
    return [path for path in tree.sources(folder, *SOURCES) if TEST_FILE.search(path)]


def _dependencies(tree: Tree, folder: str) -> set[str]:
    return {name for key in DEPENDENCY_FIELDS for name in table(tree.json(join(folder, "package.json")), key)}


def _test_steps(
    tree: Tree, folder: str, scripts: Table, manager: str, declared: set[str], *, is_root_of_members: bool
) -> list[str]:
    name = next((name for name in ("test", "test:unit", "test:ci") if _is_a_test(scripts.get(name))), None)
    if name is None:
        tests = _test_files(tree, folder)
        runner = next((command for runner, command in _RUNNERS.items() if runner in declared), None)
        if is_root_of_members or not tests:
            return []
        if runner:
            return [_direct(runner, manager, declared)]
        return ["node --test"] if any("node:test" in tree.text(path) for path in tests[:10]) else []
    steps = [step for hook in (f"pre{name}", name, f"post{name}") for step in _steps(scripts.get(hook))]
    kept = [step for step in steps if not _is_no_test(step, scripts)]
    is_one_chain = not re.search(r"[;|()]|\bcd ", " ".join(steps))
    if not any(_WATCH_OPTION.search(_expanded(step, scripts)) for step in kept) and (kept == steps or not is_one_chain):
        return [f"{manager} test" if name == "test" else f"{manager} run {name}"]
    watching = {step: _expanded(step, scripts) for step in kept if _WATCH_OPTION.search(_expanded(step, scripts))}
    return [_direct(_WATCH_OPTION.sub("", watching.get(step, step)), manager, declared) for step in kept]


def _is_a_test(script: object) -> bool:
    return (
        isinstance(script, str) and bool(script.strip()) and not re.match(r"echo [^&]*(&& exit \d)?$|exit \d", script)
    )


def _steps(script: object) -> list[str]:
    return [step.strip() for step in script.split("&&") if step.strip()] if isinstance(script, str) else []


def _expanded(step: str, scripts: Table, depth: int = 0) -> str:
    """A step, with each script that it calls written out."""
    call = _CALLS_SCRIPT.match(step)
    if not call or call[1] not in scripts or depth > 3:
        return step
    inner = " && ".join(_expanded(each, scripts, depth + 1) for each in _steps(scripts[call[1]]))
    return inner + step[call.end() :].replace(" -- ", " ", 1)


def _is_no_test(step: str, scripts: Table) -> bool:
    call = _CALLS_SCRIPT.match(step)
    is_named_so = call is not None and _IS_NO_TEST_SCRIPT.fullmatch(call[1]) is not None
    return is_named_so or all(map(_IS_NO_TEST.fullmatch, _steps(_expanded(step, scripts))))


def _direct(step: str, manager: str, declared: set[str]) -> str:
    """A script's step as a command of its own, for which the project's programs are not on PATH."""
    variables = _VARIABLES.match(step)
    prefix, rest = (variables[0], step[variables.end() :]) if variables else ("", step)
    if rest.partition(" ")[0] not in {*declared, *_RUNNERS, "tsc"} - {"npm", "pnpm", "yarn", "node"}:
        return step
    return prefix + {"npm": "npx", "pnpm": "pnpm exec", "yarn": "yarn run"}[manager] + f" {rest}"


def _build_member(manager: str, member: str, tree: Tree) -> str:
    name = re.sub(r"[^\w@/.-]", "", str(tree.json(join(member, "package.json")).get("name")))
    forms = {"npm": "npm run build -w {}", "pnpm": "pnpm --filter {} run build", "yarn": "yarn workspace {} run build"}
    return forms[manager].format(name)


def _test_imports(tree: Tree, folder: str) -> set[str]:
    """What the uppermost test files import in their first lines."""
    tests = sorted(_test_files(tree, folder), key=lambda path: path.count("/"))
    tests = [path for path in tests if "fixture" not in path][:MOST_FILES_READ]
    return {name for path in tests for name in _IMPORT.findall(tree.text(path)[:MOST_CHARACTERS_READ])}


def _imports_built_output(tree: Tree, folder: str) -> bool:
    built = "|".join(built_folders(tree, folder))
    return bool(built) and any(
        re.fullmatch(rf"\.\./?|(\.\.?/)+({built})(/.*)?", n) for n in _test_imports(tree, folder)
    )


def _collection(tree: Tree, folder: str, text: str, manager: str, declared: set[str]) -> list[tuple[str, str]]:
    """Load the tests with a filter that selects none. Without such a filter, see that what they import is there."""
    first = re.sub(r"^((npx|pnpm|yarn) (exec |run )?)", "", _steps(text)[0])
    runner = _VARIABLES.sub("", first, count=1).partition(" ")[0]
    if runner in _ONLY_COLLECT and not re.search(r"[;|()<>]", first):
        plain = re.sub(r" --(coverage|typecheck|run)(?!\S)", "", first)
        return [(folder, f"{_direct(plain, manager, declared)} {_ONLY_COLLECT[runner]}")]
    # TypeScript has aliases, and Yarn may have no node_modules, so only plain JavaScript's imports can be looked up.
    if manager == "yarn" or tree.first(folder, "tsconfig.json", "jsconfig.json") or "build" in text:
        return []
    names = {
        found[0] for name in _test_imports(tree, folder) if (found := re.match(r"(@[\w.-]+/)?\w[\w.-]*(?![^/])", name))
    }
    names -= {str(tree.json(join(folder, "package.json")).get("name"))}
    return [(folder, f"node -e '{_LOOK_UP}' {' '.join(sorted(names))}")] if names else []
