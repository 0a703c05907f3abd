"""Getting an issue's text and images, from wherever the user has them."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ctxagent.agent.events import Listener
from ctxagent.agent.issues import github
from ctxagent.agent.issues.image_links import ImageHost, link_name
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.records import updated
from ctxagent.common.text import decode_saved_text, encodable
from ctxagent.sandbox.checkout import Checkout
from ctxagent.store.images import load_image, read_image_bytes
from ctxagent.store.trajectory import Image

MAX_ISSUE_CHARS = 200_000
MAX_ISSUE_BYTES = 4 * MAX_ISSUE_CHARS

_ISSUE_URL = re.compile(r"https?://(?:www\.)?([^/]+)/([\w.-]+/[\w.-]+)/(issues|pull)/(\d{1,9})(?:[/?#]\S*)?")

MAX_IMAGES = 10
MAX_LINKS_TRIED = 20


@dataclass(frozen=True)
class Issue:
    """`image_links` are on `image_host`. Once they are fetched, each is in `images` or named in `missing_images`."""

    text: str
    url: str | None = None
    image_links: tuple[str, ...] = ()
    image_host: ImageHost = field(default_factory=ImageHost)
    images: tuple[Image, ...] = ()
    missing_images: tuple[str, ...] = ()
    is_pull_request: bool = False

    @property
    def title(self) -> str:
        return self.text.partition("\n")[0].lstrip("# ").strip()


class GitHubLink(NamedTuple):
    repo: github.GitHubRepo
    number: int
    is_pull_request: bool


def read_issue(source: str | Path | int, checkout: Checkout) -> Issue:
    """Read an issue from a file (Path), from GitHub (its number or URL), or from the text itself."""
    url, repo, is_pull_request = None, None, False
    links: list[str] = []
    if isinstance(source, Path):
        text = read_issue_file(source)
    elif isinstance(source, int):
        repo = github.GitHubRepo.of_remote(checkout.origin())
        if repo is None:
            raise InputError(
                f"Cannot look up issue {source}: `origin` is not on {github.host()}. Give its URL or text."
            )
        text, url, links, is_pull_request = repo.issue(source)
    elif re.fullmatch(r"https?://\S+", source.strip()):
        if not (link := github_link(source)):
            raise InputError(
                f"Only issues on {github.host()} can be fetched, as https://{github.host()}/OWNER/NAME/issues/N. "
                "For GitHub Enterprise set GITHUB_SERVER_URL. Otherwise save the text in a file."
            )
        repo = link.repo
        text, url, links, is_pull_request = repo.issue(link.number)
    else:
        text = source
    text = _tidy(text)
    if not text:
        raise InputError("The issue is empty. Describe the bug, or give a file or a GitHub issue that does.")
    if len(text) > MAX_ISSUE_CHARS:
        raise _too_long()
    issue = Issue(text, url, is_pull_request=is_pull_request)
    return with_links(issue, repo, links) if repo else issue


def with_links(issue: Issue, repo: github.GitHubRepo, links: Sequence[str]) -> Issue:
    """Add the links of images that were posted in `repo`."""
    if not links:
        return issue
    host = ImageHost(github.server(), repo.slug, github.token())
    return replace(issue, image_links=(*issue.image_links, *links), image_host=host)


def github_link(text: str) -> GitHubLink | None:
    """Read the URL of an issue or a pull request. None if it is not one, or not on the user's GitHub server."""
    found = _ISSUE_URL.fullmatch(text.strip())
    if not found or found[1].partition(":")[0] != github.host():
        return None
    return GitHubLink(github.GitHubRepo(found[2]), int(found[4]), is_pull_request=found[3] == "pull")


def checked_request(message: str) -> str:
    """Tidy the user's request for a later round, as an issue is tidied."""
    if len(text := _tidy(message)) > MAX_ISSUE_CHARS:
        raise InputError(f"The message is over {MAX_ISSUE_CHARS:,} characters. Shorten it.")
    return text


def _tidy(text: str) -> str:
    return encodable(text).removeprefix("\ufeff").replace("\r\n", "\n").strip()


def decode_issue(data: bytes, name: str) -> str:
    if len(data) > MAX_ISSUE_BYTES:
        raise _too_long()
    return decode_saved_text(data, name)


def read_issue_file(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            return decode_issue(file.read(MAX_ISSUE_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"Cannot read the file {path}: {error.strerror}. Check the path.") from None


def _too_long() -> InputError:
    return InputError(f"The issue is over {MAX_ISSUE_CHARS:,} characters. Shorten it; put long logs in the repository.")


def read_attachments(paths: Sequence[Path]) -> list[Image]:
    """Load the attached images. Each goes by its file's name, since the model has no use for the user's folders."""
    if len(paths) > MAX_IMAGES:
        raise InputError(f"{len(paths)} images are attached, and the limit is {MAX_IMAGES}. Attach fewer.")
    images = [load_image(read_image_bytes(path), str(path)) for path in paths]
    return [updated(image, name=encodable(Path(image.name).name)) for image in images]


async def with_images(
    issue: Issue, attached: list[Image], fetch: Callable[[str], Awaitable[bytes]], listener: Listener
) -> Issue:
    """The attachments come first, and then the issue's `image_links` in their order."""
    links = list(dict.fromkeys(issue.image_links))
    if links:
        listener(Notice("Fetching the issue's images", transient=True))
    fetched = await asyncio.gather(*map(fetch, links[:MAX_LINKS_TRIED]), return_exceptions=True)
    images, missing = list(attached), []
    for link, data in zip(links, fetched, strict=False):
        name = encodable(link_name(link))
        try:
            if isinstance(data, BaseException):
                raise data
            if len(images) == MAX_IMAGES:
                raise InputError(f"{name} is past the limit of {MAX_IMAGES} images.")
            images.append(await asyncio.to_thread(load_image, data, name))
        except InputError as error:
            missing.append(name)
            listener(Notice(f"Warning: an image of the issue is left out. {error} --attach takes a copy of it."))
    if more := len(links) - len(fetched):
        missing.append(f"{more} more")
        listener(Notice(f"Warning: the issue's last {more} images are left out: only {MAX_LINKS_TRIED} are tried."))
    return replace(issue, images=tuple(images), missing_images=tuple(missing))
