"""The images that an issue links to. Anyone can write an issue, so only its host's own addresses are ever asked."""

import asyncio
import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

import httpx

from ctxagent.common.errors import InputError
from ctxagent.common.text import shortened
from ctxagent.store.images import MAX_IMAGE_BYTES

SECONDS_FOR_AN_IMAGE = 30
MAX_REDIRECTS = 5

_GITHUB_UPLOADS = "github-production-user-asset-6210df.s3.amazonaws.com"


def links_in(markdown: str, html: str | None) -> list[str]:
    """The host's own `html` is better where there is one: its links to a private repository's images are signed."""
    if html is None:
        from markdown_it import MarkdownIt

        html = MarkdownIt().render(markdown)
    finder = _ImageFinder()
    finder.feed(html)
    return finder.links


def link_name(link: str) -> str:
    """A link as it may be shown: without the query and the user part, which can hold a signature or a password."""
    return shortened(re.sub(r"(?<=://)[^/]*@|[?#].*", "", link), 200)


@dataclass(frozen=True)
class ImageHost:
    """`token` goes to `server` alone, and only for uploads: those that name no repository, and those of `slug`."""

    server: str = "https://github.com"
    slug: str = ""
    token: str | None = field(default=None, repr=False)

    async def fetch(self, link: str) -> bytes:
        """Download an image. Raises InputError, which names the link and the reason."""
        try:
            async with asyncio.timeout(SECONDS_FOR_AN_IMAGE), httpx.AsyncClient(timeout=None) as client:
                return await self._follow(client, httpx.URL(self.server).join(link))
        except TimeoutError:
            reason = f"it took over {SECONDS_FOR_AN_IMAGE} s"
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            reason = f"it cannot be reached ({type(error).__name__})"
        except InputError as error:
            reason = str(error)
        raise InputError(f"{link_name(link)} was not fetched: {reason}.")

    def owns(self, url: httpx.URL) -> bool:
        server = httpx.URL(self.server)
        if (url.scheme, url.port) != (server.scheme, server.port) or url.userinfo:
            return False
        if server.host == "github.com":
            return url.host in (server.host, _GITHUB_UPLOADS) or url.host.endswith(".githubusercontent.com")
        return url.host in (server.host, f"media.{server.host}", f"raw.{server.host}")

    def headers_for(self, url: httpx.URL) -> dict[str, str]:
        uploads = rf"/(user-attachments/assets|storage/user|{re.escape(self.slug)}/assets)(/[\w-]+)+(\.\w+)?"
        is_upload = url.host == httpx.URL(self.server).host and re.fullmatch(uploads, url.path, re.IGNORECASE)
        # A compressed answer could unpack to any size.
        plain = {"Accept-Encoding": "identity"}
        return plain | {"Authorization": f"Bearer {self.token}"} if self.token and is_upload else plain

    async def _follow(self, client: httpx.AsyncClient, url: httpx.URL) -> bytes:
        for hop in range(MAX_REDIRECTS + 1):
            if not self.owns(url):
                raise InputError(f"it {'leads' if hop else 'is'} outside {httpx.URL(self.server).host}'s own addresses")
            async with client.stream("GET", url, headers=self.headers_for(url)) as response:
                if not response.has_redirect_location:
                    return await _body(response)
                url = url.join(response.headers["location"])
        raise InputError(f"it redirects more than {MAX_REDIRECTS} times")


async def _body(response: httpx.Response) -> bytes:
    if response.status_code != 200:
        raise InputError(f"the host answered {response.status_code}")
    too_large = InputError(f"it is over {MAX_IMAGE_BYTES >> 20} MB")
    if int(response.headers.get("content-length", 0)) > MAX_IMAGE_BYTES:
        raise too_large
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        if len(data) > MAX_IMAGE_BYTES:
            raise too_large
    return bytes(data)


class _ImageFinder(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        if tag == "img" and (link := attributes.get("src")) and "emoji" not in (attributes.get("class") or ""):
            self.links.append(link.strip())
