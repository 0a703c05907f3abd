"""The client against answers that the Engine API documents, from a scripted engine on loopback."""

import asyncio
import json
import os
import shutil
import ssl
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from docker import APIClient
from docker.tls import TLSConfig

from ctxagent.common.errors import ImageMissingError, InputError, PullLimitError
from ctxagent.sandbox.docker.container import Container
from ctxagent.sandbox.docker.images import build_image, pull_if_missing
from ctxagent.sandbox.environments.recipe import choose_recipe
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.store.config import EnvironmentConfig, SandboxConfig

ARM_IMAGE = {"Id": "sha256:1", "Architecture": "arm64", "Config": {}}


class Engine(BaseHTTPRequestHandler):
    """Its container answers each line with that line, in a frame that is written at once."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.server.paths.append(path := self.path.partition("?")[0])
        if path.endswith("/attach"):
            self.wfile.write(b"HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n")
            self.server.attached = self.connection
            for line in self.rfile:
                self.wfile.write(struct.pack(">B3xL", 1, len(line)) + line)
            self.close_connection = True
        elif path.endswith("/images/create"):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            for event in self.server.pull:
                data = json.dumps(event).encode() + b"\n"
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if event else b"ff\r\ncut off")
            self.wfile.write(b"0\r\n\r\n" * all(self.server.pull))
            self.close_connection = True
        else:
            found = self.server.image if "/images/" in path else {"Id": "c1"}
            body = json.dumps(found or {"message": "No such image"}).encode()
            self.wfile.write(
                b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (200 if found else 404, len(body), body)
            )

    do_GET = do_POST

    def do_DELETE(self):
        self.do_POST()
        if self.server.ends_streams:
            self.server.attached.shutdown(2)


@pytest.fixture
def engine():
    with ThreadingHTTPServer(("127.0.0.1", 0), Engine) as server:
        server.paths, server.image, server.pull, server.ends_streams = [], None, [], False
        server.handle_error = lambda *_: None
        server.api = APIClient(f"tcp://127.0.0.1:{server.server_port}", version="1.44")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


async def talk_then_close_while_reading(api):
    async with asyncio.timeout(60):
        container = await Container.start(api, "image", SandboxConfig(), {})
        try:
            await container.send(b"hello\n")
            answer = await container.receive()
            reading = asyncio.ensure_future(container.receive())
            await asyncio.sleep(0.05)
        finally:
            await container.close()
        await asyncio.gather(reading, return_exceptions=True)
    return answer


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_a_stream_over_tls(engine, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = engine.get_request
    engine.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), None)
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    tls = TLSConfig(ca_cert=str(certificate), verify=True)
    api = APIClient(f"tcp://127.0.0.1:{engine.server_port}", version="1.44", tls=tls)
    assert asyncio.run(talk_then_close_while_reading(api)) == b"hello\n"


def test_a_stream_over_ssh_closes_while_a_command_runs(engine, tmp_path, monkeypatch):
    pytest.importorskip("paramiko")
    (tmp_path / "ssh").write_text(
        f"#!{sys.executable} -S\nimport os, select, socket\n"
        f"engine = socket.create_connection(('127.0.0.1', {engine.server_port})).detach()\n"
        "while data := os.read(source := select.select([0, engine], [], [])[0][0], 65536):\n"
        "    os.write(1 if source else engine, data)\n"
    )
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    engine.ends_streams = True
    api = APIClient("ssh://localhost", version="1.44", use_ssh_client=True)
    assert asyncio.run(talk_then_close_while_reading(api)) == b"hello\n"


@pytest.mark.parametrize(
    ("event", "error", "message"),
    [
        ({"errorDetail": {"message": "rate limit"}}, PullLimitError, "rate limit"),
        ({"errorDetail": {"message": "no space left"}}, ImageMissingError, "no space left"),
        (None, ImageMissingError, "Could not pull"),
    ],
)
def test_a_pull_that_fails_after_its_200(engine, event, error, message):
    engine.pull, said = [{"status": "Downloading", "progressDetail": {"current": 1, "total": 4}}, event], []
    with pytest.raises(error, match=message):
        pull_if_missing(engine.api, "python:3.12", None, said.append)
    assert "Pulling python:3.12: Downloading 25%" in said


@pytest.mark.parametrize(("platform", "pulls"), [("linux/aarch64", False), ("linux/amd64", True)])
def test_an_image_of_several_platforms(engine, platform, pulls):
    engine.image, engine.pull = ARM_IMAGE, [{"status": "Pull complete"}]
    assert pull_if_missing(engine.api, "python:3.12", platform, lambda _: None) == ARM_IMAGE
    assert ("/v1.44/images/create" in engine.paths) == pulls


def test_an_image_that_would_lose_the_tree_is_refused(engine, repo):
    engine.image, snapshot = ARM_IMAGE | {"Config": {"Volumes": {"/testbed": {}}}}, take_snapshot(repo)
    recipe = choose_recipe(snapshot, EnvironmentConfig(image="mine"))
    with pytest.raises(InputError, match="makes /testbed a volume"):
        asyncio.run(build_image(engine.api, SandboxConfig(), snapshot, recipe, lambda _: None))
    snapshot.close()
