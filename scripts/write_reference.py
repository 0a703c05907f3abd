"""Write the reference of commands and settings from the code. `make docs` runs it.

A command's text is its docstring and its options' help. A setting's meaning is the docstring under its field.
"""

import ast
import inspect
import itertools
import json
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import typer
from pydantic import SecretStr
from pydantic.fields import FieldInfo
from typer.core import TyperGroup, TyperOption

from ctxagent.cli.app import JOBS, build_app
from ctxagent.store.config import Config, Section
from ctxagent.training.judge.recipe import JudgeRecipe
from ctxagent.training.nightly.settings import NightSettings
from ctxagent.training.recipe import Recipe

FOLDER = Path(__file__).parents[1] / "docs" / "reference"

NOTICE = "<!-- `make docs` writes this page from the code. Edit the code, not the page. -->"
COMMANDS_INTRODUCTION = """\
This page lists every command with its arguments and options, as `ctxagent COMMAND --help` does. Every command also
takes `--help`, and `--verbose`, which shows the debug log on standard error with secrets hidden. `ctxagent --version`
prints the version, and `ctxagent --install-completion` adds completion to your shell.

Most options that have no default here stand for one of the [settings](settings.md), and leave it as it is."""
SETTINGS_INTRODUCTION = """\
This page lists every setting with its type, default and meaning. You can give `max_steps` of the section `agent` in
four ways, of which the later ones win:

1. As `max_steps = 50` under `[agent]` in `config.toml` in the state folder, or in the file given with `--config`.
2. As the variable `CTXAGENT_AGENT_MAX_STEPS=50`. Lists and tables are written as JSON.
3. As `--set agent.max_steps=50`, with a TOML value or a bare string.
4. As a [command's own option](commands.md), here `--max-steps 50`.

An unknown setting is an error. The sections of `train`, `judge train` and `nightly` go only in those commands' own
`--config` file or `--set`. Their defaults are those before any `--preset`, which replaces many of them."""


class Part(NamedTuple):
    """A part of the settings page. It shows the sections that `settings` adds to its base class."""

    title: str
    settings: type[Config]
    introduction: str


PARTS = [
    Part("General settings", Config, "These settings apply to `solve`, and to the other commands that run a model."),
    Part("Training a policy", Recipe, "`ctxagent train` takes these sections, and the general ones for its rollouts."),
    Part("Training a judge", JudgeRecipe, "`ctxagent judge train` takes these sections, and `model.name`."),
    Part("Nightly", NightSettings, "`ctxagent nightly` takes these sections, and those of `ctxagent train`."),
]

_TYPE_NAMES = {str: "text", SecretStr: "secret text", int: "integer", float: "number", bool: "true or false"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
# A bound from here up only keeps out absurd values, and would tell the reader nothing.
_HUGE = 1e9


class Undescribed(Exception):
    """A command, option or setting has no text."""


def pages() -> dict[Path, str]:
    return {FOLDER / "commands.md": commands_page(), FOLDER / "settings.md": settings_page()}


def commands_page() -> str:
    root = typer.main.get_command(build_app())
    contents, blocks = [], []
    for job, entries in JOBS.items():
        commands = {name: command for word in entries for name, command in _commands(root, [word])}
        contents.append([job, ", ".join(f"[`{name}`](#ctxagent-{name.replace(' ', '-')})" for name in commands)])
        blocks += [f"## {job}", *(describe_command(name, command) for name, command in commands.items())]
    return _page("Commands", COMMANDS_INTRODUCTION, _table(["Job", "Commands"], contents), *blocks)


def _commands(group: Any, words: list[str]) -> Iterator[tuple[str, Any]]:
    """Load the command that the last of `words` names in `group`, and those under it."""
    _, command, _ = group.resolve_command(typer.Context(group), words[-1:])
    if command.callback:
        yield " ".join(words), command
    if isinstance(command, TyperGroup):
        for word in command.commands:
            yield from _commands(command, [*words, word])


def describe_command(name: str, command: Any) -> str:
    if not command.help:
        raise Undescribed(f"`{name}` has no docstring.")
    usage, rows = [f"ctxagent {name}"], []
    for parameter in sorted(command.params, key=lambda parameter: isinstance(parameter, TyperOption)):
        if not parameter.help:
            raise Undescribed(f"{parameter.opts[0]} of `{name}` has no help.")
        spelling = _spelling(parameter)
        if parameter.required:
            usage.append(spelling)
        elif not isinstance(parameter, TyperOption):
            usage.append(spelling if spelling.startswith("[") else f"[{spelling}]")
        bounds = _range({"ge": parameter.min, "le": parameter.max})
        rows.append(
            [f"`{spelling}` ({bounds})" if bounds else f"`{spelling}`", _option_default(parameter), parameter.help]
        )
    table = _table(["Argument or option", "Default", "Meaning"], rows)
    return f"### ctxagent {name}\n\n```\n{' '.join(usage)} [OPTIONS]\n```\n\n{command.help}\n\n{table}"


def _spelling(parameter: Any) -> str:
    value = parameter.metavar or "|".join(parameter.type_descriptor.choices or [parameter.name.upper()])
    if not isinstance(parameter, TyperOption):
        return value
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {value}"


def _option_default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if isinstance(parameter.show_default, str):  # The value itself depends on the machine.
        return parameter.show_default
    if isinstance(parameter.default, bool):
        return "on" if parameter.default else "off"
    return "" if parameter.default in (None, "") else f"`{parameter.default}`"


def settings_page() -> str:
    blocks = []
    for title, settings, introduction in PARTS:
        blocks += [f"## {title}", introduction]
        own = {name: settings.model_fields[name] for name in inspect.get_annotations(settings)}
        sections = {name: section for name, field in own.items() if (section := _section_in(field.annotation))}
        if loose := [_setting_row(settings, name, "") for name in own if name not in sections]:
            blocks.append(_settings_table(loose))
        for name, section in sections.items():
            blocks += [f"### {name}", describe_section(name, section)]
    return _page("Settings", SETTINGS_INTRODUCTION, *blocks)


def describe_section(name: str, section: type[Section]) -> str:
    if not section.__doc__:
        raise Undescribed(f"{section.__name__} has no docstring.")
    summary = inspect.cleandoc(section.__doc__).partition("\n\n")[0]
    return f"{summary}\n\n{_settings_table(_setting_rows(section, f'{name}.'))}"


def _setting_rows(section: type[Section], prefix: str) -> Iterator[list[str]]:
    for name, field in section.model_fields.items():
        yield _setting_row(section, name, prefix)
        if inner := _section_in(field.annotation):
            yield from _setting_rows(inner, f"{prefix}{name}.")


def _setting_row(section: type[Section], name: str, prefix: str) -> list[str]:
    field = section.model_fields[name]
    kind = _type_name(field.annotation, field.metadata)
    return [f"`{prefix}{name}`", kind, _setting_default(field), _meaning(section, name)]


def _section_in(annotation: Any) -> type[Section] | None:
    """Find the section in an annotation such as `Prices` or `Prices | None`."""
    members = (annotation, *get_args(annotation))
    return next((member for member in members if inspect.isclass(member) and issubclass(member, Section)), None)


def _meaning(section: type[Section], name: str) -> str:
    """Read the docstring under a field. pydantic can too, but would then parse the source at every start."""
    owner = next(each for each in section.__mro__ if name in inspect.get_annotations(each))
    (definition,) = ast.parse(inspect.getsource(owner)).body
    for statements in itertools.pairwise(definition.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=field)), ast.Expr(ast.Constant(str(text))) if field == name:
                return " ".join(text.split())
    raise Undescribed(f"{owner.__name__}.{name} has no docstring under it.")


def _type_name(annotation: Any, constraints: Iterable[Any] = ()) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        field = FieldInfo.from_annotation(annotation)
        return _type_name(field.annotation, field.metadata)
    if origin in (Union, types.UnionType):
        return " or ".join(_type_name(member) for member in arguments if member is not types.NoneType)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is list:
        return f"list of {_type_name(arguments[0])}"
    if origin is dict or _section_in(annotation):
        return "table"
    bounds = _range({key: getattr(each, key) for each in constraints for key in _BOUNDS if hasattr(each, key)})
    return f"{_TYPE_NAMES[annotation]} {bounds}".strip()


def _range(bounds: dict[str, float | None]) -> str:
    shown = {key: bound for key, bound in bounds.items() if bound is not None and bound < _HUGE}
    if shown.keys() == {"ge", "le"}:
        return f"from {shown['ge']:,.10g} to {shown['le']:,.10g}"
    return " and ".join(f"{sign} {shown[key]:,.10g}" for key, sign in _BOUNDS.items() if key in shown)


def _setting_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    return "unset" if default is None else f"`{json.dumps(default)}`"


def _settings_table(rows: Iterable[list[str]]) -> str:
    return _table(["Setting", "Type", "Default", "Meaning"], rows)


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [headings, ["---" for _ in headings], *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _page(title: str, *blocks: str) -> str:
    return "\n\n".join([f"# {title}", NOTICE, *blocks]) + "\n"


if __name__ == "__main__":
    try:
        written = pages()
    except Undescribed as error:
        sys.exit(f"{error} Add one in the code, and run `make docs` again.")
    FOLDER.mkdir(parents=True, exist_ok=True)
    for path, text in written.items():
        path.write_text(text, encoding="utf-8")
