"""Fetching a source distribution, without running any of it."""

import html
import io
import re
import shutil
import tarfile
import zipfile
from pathlib import Path
from urllib.parse import urljoin

import httpx
from packaging.utils import InvalidSdistFilename, canonicalize_name, canonicalize_version, parse_sdist_filename

from ctxagent.common.digests import digest
from ctxagent.common.errors import InputError, SandboxError
from ctxagent.common.extras import optional
from ctxagent.common.text import without_credentials
from ctxagent.sandbox.environments.grants import collect_grants
from ctxagent.store.config import EnvironmentConfig


def unpack_sdist(sdist: str, sha256: str | None, target: Path) -> None:
    """Unpack `name==version` from the package index, or an archive on disk, into `target`."""
    data = Path(sdist).read_bytes() if Path(sdist).is_file() else _download(sdist)
    if sha256 and digest(data) != sha256.lower():
        raise InputError(f"{sdist} does not have the task's `sdist_sha256`. Check the task, and your package index.")
    staging = target.with_name("unpacked")
    try:
        if zipfile.is_zipfile(io.BytesIO(data)):
            zipfile.ZipFile(io.BytesIO(data)).extractall(staging)
        else:
            with tarfile.open(fileobj=io.BytesIO(data)) as archive:
                archive.extractall(staging, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile) as error:
        raise InputError(f"{sdist} cannot be unpacked ({error}). Check the task's `sdist`.") from None
    tops = list(staging.iterdir())
    top = tops[0] if len(tops) == 1 and tops[0].is_dir() else staging
    shutil.rmtree(top / ".git", ignore_errors=True)
    top.replace(target)


def _download(requirement: str) -> bytes:
    name, _, version = requirement.partition("==")
    if not version:
        raise InputError(f"`sdist` must be NAME==VERSION or an existing file, not {requirement!r}.")
    index = collect_grants(EnvironmentConfig(share=["index"])).variables.get("PIP_INDEX_URL")
    index = index or optional("pip._internal.models.index", "swebench").PyPI.simple_url
    page_url = f"{index.rstrip('/')}/{canonicalize_name(name)}/"
    try:
        with httpx.Client(follow_redirects=True, timeout=120) as client:
            page = client.get(page_url)
            for link in re.findall(
                r'href="([^"#]+)', page.text if page.status_code == 404 else page.raise_for_status().text
            ):
                if _version_of(link.rpartition("/")[2]) == canonicalize_version(version):
                    return client.get(urljoin(page_url, html.unescape(link))).raise_for_status().content
    except httpx.HTTPError as error:
        said = without_credentials(str(error).partition("\n")[0])
        raise SandboxError(f"Could not download {requirement} ({said}). Check the network and pip's index.") from None
    raise InputError(f"The package index has no sdist of {requirement}. Check the task's `sdist`.")


def _version_of(filename: str) -> str | None:
    try:
        return canonicalize_version(parse_sdist_filename(filename)[1])
    except InvalidSdistFilename:
        return None
