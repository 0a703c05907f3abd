"""Every link, anchor and path that the docs or the source name must exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("common", "store", "sandbox", "models", "agent", "evals", "training", "viewer", "cli")
FOLDERS = (*PACKAGES, "benchmarks", "docs", "examples", "scripts", "tests")
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# The tests are left out, because they name the files of made-up repositories.
SOURCES = [
    ROOT / "Dockerfile",
    ROOT / "Makefile",
    ROOT / "action.yml",
    *(
        path
        for folder in FOLDERS
        if folder != "tests"
        for path in sorted((ROOT / folder).rglob("*"))
        if path.suffix in (".py", ".sh", ".toml", ".yml", ".yaml", ".jinja", ".html")
    ),
]

FENCED_CODE = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\((?!https?://)([^)\s]+)\)")
# Data files are not matched: a path such as `training/metrics.jsonl` lies in the state folder.
PATH = re.compile(rf"(?<![\w./-])(?:{'|'.join(FOLDERS)})/[\w./-]+\.(?:py|md|sh|toml|ya?ml|jinja)\b")


def prose(page):
    return FENCED_CODE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Name the page's headings as GitHub does, which numbers those that repeat."""
    found = []
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        repeats = found.count(name)
        found.append(name)
        yield f"{name}-{repeats}" if repeats else name


def links(page):
    for link in LINK.findall(prose(page)):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


def test_every_relative_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.relative_to(ROOT)}: {link}"
        for page in PAGES
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_path_that_the_docs_or_the_source_name_exists():
    missing = [
        f"{file.relative_to(ROOT)}: {path}"
        for file in [*PAGES, *SOURCES]
        for path in PATH.findall(file.read_text(encoding="utf-8"))
        if not (ROOT / path).exists()
    ]
    assert missing == []


def test_the_readme_leads_to_every_page():
    linked = {target for _, target, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in PAGES if page.name != "README.md"} - linked == set()
