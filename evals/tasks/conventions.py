"""Rows that do not say how to run their tests, completed by their data set's own conventions."""

import json
import re
import shlex
from typing import Any

from ctxagent.agent.proof.paths import is_test
from ctxagent.common.diffs import read_patch

Fields = dict[str, Any]

_CONDA = "source /opt/miniconda3/bin/activate; conda activate testbed"
_EDITABLE = "python -m pip install -e ."
_LOCALE = (
    "sed -i '/en_US.UTF-8/s/^# //g' /etc/locale.gen && locale-gen; "
    "export LANG=en_US.UTF-8 LANGUAGE=en_US:en LC_ALL=en_US.UTF-8"
)
# The log parser, what runs first, and the test command.
_SWE_BENCH = {
    "astropy/astropy": ("astropy", f"{_EDITABLE}[test]", "pytest -rA"),
    "django/django": (
        "django",
        f"{_LOCALE}; {_EDITABLE}",
        "./tests/runtests.py -v 2 --settings=test_sqlite --parallel 1",
    ),
    "matplotlib/matplotlib": ("matplotlib", _EDITABLE, "pytest -rA"),
    "mwaskom/seaborn": ("seaborn", f"{_EDITABLE}[dev]", "pytest --no-header -rA"),
    "pallets/flask": ("flask", _EDITABLE, "pytest -rA"),
    "psf/requests": ("requests", "python -m pip install .", "pytest -rA"),
    "pydata/xarray": ("xarray", _EDITABLE, "pytest -rA"),
    "pylint-dev/pylint": ("pylint", _EDITABLE, "pytest -rA"),
    "pytest-dev/pytest": ("pytest", _EDITABLE, "pytest -rA"),
    "scikit-learn/scikit-learn": ("scikit", f"{_EDITABLE} --no-use-pep517 --no-build-isolation", "pytest -rA"),
    "sphinx-doc/sphinx": ("sphinx", f"{_EDITABLE}[test]", "tox --current-env -epy39 -v --"),
    "sympy/sympy": (
        "sympy",
        _EDITABLE,
        "PYTHONWARNINGS=ignore::UserWarning,ignore::SyntaxWarning bin/test -C --verbose",
    ),
}
_SWE_GYM = {
    "bokeh/bokeh": ("pytest", ":", "pytest -rA -n0"),
    "conan-io/conan": ("pytest", "export PYTHONPATH=${PYTHONPATH:-}:$PWD", "pytest -n0 -rA"),
    "dask/dask": ("pytest", ":", "pytest -n0 -rA --color=no"),
    "facebookresearch/hydra": ("pytest", ":", "pytest -rA --tb=long"),
    "getmoto/moto": ("pytest", ":", "pytest -n0 -rA"),
    "iterative/dvc": ("pytest", ":", "pytest -rA"),
    "modin-project/modin": ("pytest", ":", "pytest -n0 -rA"),
    "pandas-dev/pandas": ("pytest", f"{_EDITABLE} --no-build-isolation", "pytest -rA --tb=long"),
    "project-monai/monai": ("pytest", ":", "pytest -rA"),
    "pydantic/pydantic": ("pytest_v2", ":", "pytest -rA --tb=short -vv -o console_output_style=classic --no-header"),
    "python/mypy": ("pytest", ":", "pytest -n0 -rA"),
}
_NOT_TESTS = (".json", ".png", ".csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")


def complete(row: Fields) -> Fields:
    """Fill in a row's image, test command and log parser. What the row itself gives always wins."""
    fields = {name: value for name, value in row.items() if value is not None}
    if "image_name" in fields and "test_patch" not in fields and "bug_patch" not in fields:
        return _swe_smith(fields)
    repo = str(fields.get("repo", "")).lower()
    if "eval_script" in fields or "test_cmd" in fields or repo not in _SWE_BENCH | _SWE_GYM:
        return fields
    name = str(fields.get("instance_id")).lower()
    if repo in _SWE_BENCH:
        image = f"swebench/sweb.eval.x86_64.{name.replace('__', '_1776_')}:latest"
    else:
        image = f"xingyaoww/sweb.eval.x86_64.{name.replace('__', '_s_')}:latest"
    parser, prelude, command = (_SWE_BENCH | _SWE_GYM)[repo]
    if repo == "astropy/astropy" and str(fields.get("version")).startswith(("0.", "1.")):
        command += " -vv -o console_output_style=classic --tb=no"  # Its pytest is too old to list passes under -rA.
    targets = shlex.join(_test_targets(repo, str(fields.get("test_patch", ""))))
    test_cmd = f"{{ {_CONDA}; {prelude}; }} >/dev/null 2>&1; {command} {targets}"
    return _with_image(fields, image) | {"log_parser": f"parse_log_{parser}", "test_cmd": test_cmd} | fields


def _test_targets(repo: str, test_patch: str) -> list[str]:
    if repo == "python/mypy":
        return ["-k", " or ".join(re.findall(r"\[case ([^\]]+)\]", test_patch))]
    paths = [file.path for file in read_patch(test_patch) if not file.path.endswith(_NOT_TESTS)]
    if repo == "django/django":
        return [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in paths]
    return paths


def _swe_smith(fields: Fields) -> Fields:
    """Convert a SWE-smith row, whose `patch` makes the bug. The failing tests' files are hidden."""

    def files_of(column: str) -> list[str]:
        names = fields.get(column, [])
        names = json.loads(names) if isinstance(names, str) else names
        return sorted({str(name).partition("::")[0] for name in names if ".py::" in str(name)})

    failing = files_of("FAIL_TO_PASS")
    command = (
        f"pytest --disable-warnings --color=no --tb=no -rA {shlex.join(sorted({*failing, *files_of('PASS_TO_PASS')}))}"
    )
    derived = {"hidden_files": list(filter(is_test, failing)), "bug_patch": fields.get("patch", "")}
    if failing:  # Its rows in other languages must give a `test_cmd`.
        derived["test_cmd"] = f"{{ {_CONDA}; }} >/dev/null 2>&1; {command}"
    return _with_image(fields, fields["image_name"]) | derived | fields | {"patch": ""}


def _with_image(fields: Fields, image: str) -> Fields:
    return {} if "path" in fields or "sdist" in fields else {"image": image}
