"""The server behind `view`. It shows private code, so it answers only on loopback, by that name, and with its key."""

import contextlib
import errno
import re
import secrets
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs

from ctxagent.common.errors import CtxagentError, InputError
from ctxagent.viewer.loading.catalogue import Catalogue, Removed, UnknownKey
from ctxagent.viewer.pages import CONTENT_POLICY
from ctxagent.viewer.records import PatchView
from ctxagent.viewer.site import Site

DEFAULT_PORT = 8765

_ADDRESS = "127.0.0.1"
# Any port, since SSH may forward another. Any other name may be a web page's, pointed here through its own DNS.
_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": f"{CONTENT_POLICY}; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class ViewerServer(socketserver.ThreadingTCPServer):
    """Serves the site under a key that is new at each start, since other local users can reach loopback."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, catalogue: Catalogue, port: int | None = None) -> None:
        super().__init__((_ADDRESS, 0), _Handler, bind_and_activate=False)
        self.root = f"/{secrets.token_urlsafe(16)}/"
        self.site, self.lock = Site(catalogue, self.root), threading.Lock()
        try:
            self._listen(port)
        except OSError as error:
            self.server_close()
            raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from None

    @property
    def url(self) -> str:
        return f"http://{_ADDRESS}:{self.server_address[1]}{self.root}"

    def _listen(self, port: int | None) -> None:
        self.server_address = _ADDRESS, DEFAULT_PORT if port is None else port
        try:
            self.server_bind()
        except OSError as error:
            if port is not None or error.errno != errno.EADDRINUSE:
                raise
            self._listen(0)
        self.server_activate()


class _Handler(BaseHTTPRequestHandler):
    server: ViewerServer
    timeout = 60

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The reader went on to another page.
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        root, hosts = self.server.root, self.headers.get_all("Host", [])
        if len(hosts) != 1 or not _HOST.fullmatch(hosts[0]):
            self._refuse("The viewer answers only as 127.0.0.1 or localhost. From another machine, use `ssh -L`.")
        elif not secrets.compare_digest(f"{path}/"[: len(root)].encode(), root.encode()):
            self._refuse("Open the whole address that `ctxagent view` printed. Its key is new at each start.")
        else:
            self._answer([part for part in path[len(root) :].split("/") if part], parse_qs(query))

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since addresses hold the key."""

    def _answer(self, parts: list[str], query: dict[str, list[str]]) -> None:
        site, status = self.server.site, HTTPStatus.OK
        try:
            with self.server.lock:
                page = site.page(parts, query)
        except Removed:
            status, page = HTTPStatus.NOT_FOUND, site.notice("This has been removed", "Its files are no longer there.")
        except UnknownKey:
            status, page = HTTPStatus.NOT_FOUND, site.notice("There is no such page", "Check the address.")
        except (CtxagentError, OSError) as error:
            status, page = HTTPStatus.INTERNAL_SERVER_ERROR, site.notice("This cannot be read", str(error))
        if isinstance(page, str):
            self._send(HTTPStatus.FOUND, b"", {"Location": page})
        elif isinstance(page, PatchView):
            attachment = {"Content-Disposition": f'attachment; filename="{page.name}"'}
            self._send(status, page.data, {"Content-Type": "application/octet-stream"} | attachment)
        else:
            self._send(status, page, {"Content-Type": "text/html; charset=utf-8"})

    def _refuse(self, reason: str) -> None:
        """Refuse in plain text, since a page would hold links, and so the key."""
        self._send(HTTPStatus.FORBIDDEN, f"{reason}\n".encode(), {"Content-Type": "text/plain; charset=utf-8"})

    def _send(self, status: HTTPStatus, body: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (_HEADERS | headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
