"""Speaking to GitHub's API: reading an issue, opening a pull request, and commenting on one."""

import asyncio
import itertools
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import httpx

from ctxagent.agent.issues.image_links import links_in
from ctxagent.common.errors import InputError
from ctxagent.common.events import interrupted
from ctxagent.common.http import send_bounded
from ctxagent.common.text import counted, printable, shortened, without_credentials

_ITEMS_PER_PAGE = 100
_MAX_PAGES = 50
_MAX_CONVERSATION_CHARS = 40_000
_OUR_MARK = "<!-- ctxagent -->"
_SECONDS_BEFORE_RETRIES = (1, 4)
_LONGEST_WAIT = 65
_SECONDS_FOR_A_REPLY = 30
_MAX_REPLY_BYTES = 64 << 20  # A page of the longest comments, each also as text and as HTML.


def server() -> str:
    """The one host that the token is for. GitHub Enterprise sets the same variables that its runners do."""
    return os.environ.get("GITHUB_SERVER_URL") or "https://github.com"


def host() -> str:
    return urlsplit(server()).hostname or ""


def api_root() -> str:
    """The API's address: a sub-domain for github.com and Enterprise Cloud, and a path for Enterprise Server."""
    on_subdomain = host() == "github.com" or host().endswith(".ghe.com")
    default = f"https://api.{host()}" if on_subdomain else f"{server().rstrip('/')}/api/v3"
    return (os.environ.get("GITHUB_API_URL") or default).rstrip("/")


def token() -> str | None:
    if found := os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN"):
        return found.strip()
    if shutil.which("gh"):
        return subprocess.run(["gh", "auth", "token", "-h", host()], capture_output=True, text=True).stdout.strip()
    return None


@dataclass(frozen=True)
class GitHubRepo:
    """`slug` is `owner/name`."""

    slug: str

    @classmethod
    def of_remote(cls, url: str | None) -> "GitHubRepo | None":
        pattern = rf"(?:\w+://)?(?:[^@/]+@)?{re.escape(host())}(?::\d+)?[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?"
        found = re.fullmatch(pattern, url or "")
        return cls(found[1]) if found else None

    def issue(self, number: int) -> "Posts":
        """Read an issue, or a pull request's description, with the comments that ctxagent did not write."""
        issue = self.request(f"/issues/{number}")
        comments = [c for c in self.pages(f"/issues/{number}/comments") if not is_ours(c.get("body") or "")]
        is_pull_request, parts = bool(issue.get("pull_request")), []
        set_off = indented if is_pull_request else str
        for comment in comments:
            author = (comment.get("user") or {}).get("login", "a deleted user")
            parts.append(f"Comment by {author}:\n{set_off(comment.get('body') or '')}".strip())
        if is_pull_request:  # Its conversation is only background, and no one could shorten it.
            sizes = itertools.accumulate(map(len, reversed(parts)))
            if older := len(parts) - sum(size <= _MAX_CONVERSATION_CHARS for size in sizes):
                parts, comments = [f"({counted(older, 'older comment')} left out.)", *parts[older:]], comments[older:]
        links = [
            link for post in (issue, *comments) for link in links_in(post.get("body") or "", post.get("body_html"))
        ]
        text = "\n\n".join([f"{issue['title']}\n\n{set_off(issue.get('body') or '')}".strip(), *parts])
        return Posts(text, issue["html_url"], links, is_pull_request)

    def can_write(self, login: str) -> bool:
        """Whether this user may push to the repository."""
        return self.request(f"/collaborators/{quote(login, safe='')}/permission")["permission"] in ("admin", "write")

    def comment(self, number: int, body: str) -> str:
        """Add a comment to an issue or a pull request, and return its URL."""
        return str(self.request(f"/issues/{number}/comments", {"body": f"{_OUR_MARK}\n{body}"})["html_url"])

    def reply_in_thread(self, number: int, first_comment: int, body: str) -> None:
        self.request(f"/pulls/{number}/comments/{first_comment}/replies", {"body": f"{_OUR_MARK}\n{body}"})

    def default_branch(self) -> str:
        return str(self.request("")["default_branch"])

    def open_pull_request(self, *, title: str, body: str, head: str, base: str, draft: bool) -> str:
        request = {"title": title, "body": body, "head": head, "base": base, "draft": draft}
        try:
            return str(self.request("/pulls", request)["html_url"])
        except InputError as error:
            if not draft or "Draft pull requests are not supported" not in str(error):
                raise
        # Not every plan has drafts, so the title must warn in their place.
        return self.open_pull_request(title=f"[Unproven] {title}", body=body, head=head, base=base, draft=False)

    def pages(self, path: str, key: str | None = None) -> Iterator[Any]:
        """Yield the items of a list, page by page. `key` names the list, if each page is an object that holds it."""
        for page in range(1, _MAX_PAGES + 1):
            answer = self.request(f"{path}?per_page={_ITEMS_PER_PAGE}&page={page}")
            items = answer[key] if key else answer
            yield from items
            if len(items) < _ITEMS_PER_PAGE:
                return
        raise InputError(
            f"{self.slug}{path} has over {_MAX_PAGES * _ITEMS_PER_PAGE:,} entries. Give the text in a file."
        )

    def request(self, path: str, body: object = None) -> Any:
        """GET a path of this repository in the REST API, or POST the `body` to it."""
        form = ".full" if path.startswith("/issues") else ""  # It adds each body as HTML.
        where = f"{self.slug}{path.partition('?')[0]}"
        # A POST that failed on the server may still have taken effect.
        return _call(self.url_of(path), body, where, form=form, may_repeat=body is None)

    def url_of(self, path: str) -> str:
        return f"{api_root()}/repos/{self.slug}{path}"


class Posts(NamedTuple):
    """An issue's text with its comments, its URL, and the links of the images in them."""

    text: str
    url: str
    image_links: list[str]
    is_pull_request: bool


def indented(text: str) -> str:
    """Set off what anyone may have written, so that none of its lines can pass for a heading of the prompt."""
    return "\n".join(f"    {line}".rstrip() for line in printable(text).strip("\n").splitlines())


def is_ours(comment: str) -> bool:
    """Whether ctxagent wrote a comment. Given back to the model, it would let it cite its own words."""
    return comment.startswith(_OUR_MARK)


def query(text: str, **variables: object) -> Any:
    """Ask the GraphQL API, which alone knows whether a review thread is resolved."""
    url = os.environ.get("GITHUB_GRAPHQL_URL") or f"{api_root().removesuffix('/v3')}/graphql"
    answer = _call(url, {"query": text, "variables": variables}, "its GraphQL API", may_repeat=True)
    if errors := answer.get("errors"):  # They come with the status 200.
        said = shortened(" ".join(str(errors[0].get("message")).split()), 300)
        raise InputError(f"GitHub refused a query ({said}). Check that the token may read pull requests, or wait.")
    return answer["data"]


def headers(form: str = "") -> dict[str, str]:
    found = {"Accept": f"application/vnd.github{form}+json", "X-GitHub-Api-Version": "2022-11-28"}
    return found | {"User-Agent": "ctxagent"} | ({"Authorization": f"Bearer {secret}"} if (secret := token()) else {})


def _call(url: str, body: object, where: str, *, form: str = "", may_repeat: bool) -> Any:
    for pause in (*_SECONDS_BEFORE_RETRIES, None):
        try:
            response = asyncio.run(_send("GET" if body is None else "POST", url, json=body, headers=headers(form)))
            if response.is_success:
                return response.json()
        except (httpx.RequestError, httpx.InvalidURL, ValueError, RecursionError) as error:
            said, place = type(error).__name__, without_credentials(url, query_mark="")
            raise InputError(f"GitHub did not answer at {place} ({said}). Check the network.") from None
        wait = _rate_limit_wait(response)
        wait = pause if wait is None and response.is_server_error and may_repeat else wait
        if pause is None or wait is None or wait > _LONGEST_WAIT or interrupted.wait(wait):
            break
    raise InputError(f"GitHub answered {response.status_code} ({_said(response)}) for {where}. {_cure(response)}")


async def _send(method: str, url: str, **request: Any) -> httpx.Response:
    """A renamed repository redirects. httpx drops the token if a redirect leads to another server."""
    async with httpx.AsyncClient(timeout=None, follow_redirects=True) as client:
        return await send_bounded(
            client, method, url, seconds=_SECONDS_FOR_A_REPLY, max_bytes=_MAX_REPLY_BYTES, **request
        )


def _rate_limit_wait(response: httpx.Response) -> float | None:
    """The seconds that GitHub asks for. None if no rate limit was reached."""
    headers = response.headers
    if response.status_code not in (403, 429):
        return None
    if headers.get("retry-after", "").isdecimal():
        return int(headers["retry-after"])
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdecimal():
        return max(0, int(headers["x-ratelimit-reset"]) - time.time() + 1)
    return 60 if response.status_code == 429 or "rate limit" in response.text else None


def _said(response: httpx.Response) -> str:
    """An item of `errors` is a string, or has a `message`, or has only a `field` and a `code`."""
    try:
        answer = response.json()
        details = [
            item if isinstance(item, str) else item.get("message") or f"`{item.get('field')}` is {item.get('code')}"
            for item in answer.get("errors") or []
        ]
        return ": ".join([answer["message"], *details])
    except (ValueError, AttributeError, LookupError, TypeError):
        return response.reason_phrase


def _cure(response: httpx.Response) -> str:
    if (wait := _rate_limit_wait(response)) is not None:
        return f"Try again in {wait / 60 + 1:.0f} min" + (
            "." if token() else ", or set GITHUB_TOKEN for a higher limit."
        )
    if response.is_server_error:
        return "Try again later."
    if "not permitted to create or approve pull requests" in response.text:
        return "Allow that in the repository's settings, under Actions, General, Workflow permissions."
    if response.status_code == 403 and (needed := response.headers.get("x-accepted-github-permissions")):
        return f"The token needs these permissions: {needed}."
    if response.status_code == 422 and response.url.path.endswith("/pulls"):
        return "Put that right, or open the pull request yourself from the branch."
    return "Check that it exists, and that GITHUB_TOKEN holds a token with access to it."
