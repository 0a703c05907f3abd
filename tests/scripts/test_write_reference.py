"""The generated reference is current, and nothing in it lacks a description."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from ctxagent.store.config import Section

reference = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "write_reference.py")))


class HalfDescribed(Section):
    """A section."""

    first: int = 1
    """The first."""
    second: int = 2


def test_the_pages_are_what_the_code_gives():
    for path, text in reference.pages().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale. Run `make docs`."


def test_a_setting_without_a_description_is_refused():
    with pytest.raises(reference.Undescribed, match=r"HalfDescribed\.second"):
        reference.describe_section("half", HalfDescribed)


def test_an_option_without_a_description_is_refused():
    def count(limit: int = 1):
        """Count."""

    app = typer.Typer(add_completion=False)
    app.command()(count)
    with pytest.raises(reference.Undescribed, match="--limit of `count`"):
        reference.describe_command("count", typer.main.get_command(app))
