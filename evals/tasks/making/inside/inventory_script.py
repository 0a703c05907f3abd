"""Lists an environment's packages, and its copies of the project's files. It runs in the sandbox, on Python 3.8+."""

from __future__ import annotations

import filecmp
import json
import os
import platform
import sys
from collections import defaultdict
from importlib import metadata
from urllib.parse import unquote

ROOT = "/testbed"
SOURCES = "/tmp/ctxagent-sources.json"
RESULT = "/tmp/ctxagent-inventory.json"


def packages() -> tuple[dict[str, str], list[str]]:
    """Exact requirements by name, and the folders of the repository that are installed editable."""
    pins, editable = {}, []
    for package in metadata.distributions():
        name = (package.metadata["Name"] or "").lower().replace("_", "-")
        direct = json.loads(package.read_text("direct_url.json") or "{}")
        url, vcs = direct.get("url"), direct.get("vcs_info")
        place = str(package.locate_file(""))
        if direct.get("dir_info", {}).get("editable"):
            editable.append(unquote(url[len("file://") :]))
        elif (place + "/").startswith(ROOT + "/"):  # What `setup.py develop` leaves.
            editable.append(place if os.path.exists(place + "/setup.py") else os.path.dirname(place))
        elif vcs:
            folder = "#subdirectory=" + direct["subdirectory"] if "subdirectory" in direct else ""
            pins[name] = f"{name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}{folder}"
        elif name and name != "pip":
            pins[name] = f"{name} @ {url}" if url else f"{name}=={package.version}"
    return pins, sorted({folder for folder in editable if (folder + "/").startswith(ROOT + "/")})


def copies(sources: list[str]) -> dict[str, str]:
    """From a source file to a twin of it, or to another release of the same module."""
    found = {}
    by_name = defaultdict(list)
    libraries = [folder for folder in sys.path if folder.endswith("-packages")]
    for source in sources:
        by_name[os.path.basename(source)].append(source)
        module = source[len("src/") :] if source.startswith("src/") else source
        for folder in libraries:
            if os.path.isfile(f"{folder}/{module}"):
                found[source] = f"{folder}/{module}"
    for top in {ROOT, "/env", os.path.expanduser("~"), *libraries}:
        for folder, _, names in os.walk(top):
            for name in by_name.keys() & names:
                other = f"{folder}/{name}"
                for source in by_name[name] if os.path.isfile(other) else []:
                    own = f"{ROOT}/{source}"
                    if os.path.realpath(other) != own and filecmp.cmp(own, other, shallow=False):
                        found[source] = other
    return found


if __name__ == "__main__":
    with open(SOURCES) as given, open(RESULT, "w") as result:
        pins, editable = packages()
        version = ".".join(platform.python_version_tuple()[:2])
        json.dump({"python": version, "pins": pins, "editable": editable, "copies": copies(json.load(given))}, result)
