"""The files that tools leave behind. The hook needs these in every turn, so this imports nothing."""

# Never looked into, unless the project keeps files there.
CACHE_FOLDERS = frozenset(
    {".git", "__pycache__", "node_modules", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"}
    | {".tox", ".nox", ".venv", "node-compile-cache"}
)
CACHE_FOLDER_PREFIX = "pytest-of-"

# These hold even without a .gitignore, for any file that git does not track.
BY_PRODUCTS = [
    *(f"{name}/" for name in sorted(CACHE_FOLDERS)),
    *("/venv/", "*.egg-info/", "*.pyc", ".coverage", ".DS_Store", ".env/", ".env.*/"),
]
ALWAYS_IGNORED = [*BY_PRODUCTS, ".env", ".env.*", "!.env.example"]


def is_cache_folder(name: str) -> bool:
    return name in CACHE_FOLDERS or name.startswith(CACHE_FOLDER_PREFIX)
