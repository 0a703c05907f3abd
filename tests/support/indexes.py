"""A package index on loopback for pip, npm, Cargo and Go, which serves made-up packages and records each request."""

import base64
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body, upstream = self.server.files.get(self.path), self.server.upstream
        self.send_response(200 if body is not None else 302 if upstream else 404)
        if body is None and upstream:
            self.send_header("Location", upstream + self.path)
        self.send_header("Content-Type", "text/html" if self.path.endswith("/") else "application/json")
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


class Index(ThreadingHTTPServer):
    """With an `upstream`, it is a mirror that redirects there for what it does not have."""

    def __init__(self, upstream=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream, self.requests, self.files = upstream, [], {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add_python_file(self, name, file_name, data):
        self.files[f"/files/{file_name}"] = data
        page = f"/simple/{name}/"
        self.files[page] = self.files.get(page, b"") + f'<a href="/files/{file_name}">{file_name}</a>'.encode()

    def add_wheel(self, name, version, requires=(), files=None):
        info = f"{name}-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        contents = {
            f"{name}.py": f"VERSION = '{version}'\n",
            f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {line}\n" for line in requires),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/RECORD": "",
        }
        self.add_python_file(name, f"{name}-{version}-py3-none-any.whl", zipped(contents | (files or {})))

    def add_npm_package(self, name, version, **fields):
        manifest = {"name": name, "version": version, **fields}
        data = tarred({"package/package.json": json.dumps(manifest), "package/index.js": f"exports.v = '{version}'"})
        self.files[path := f"/{name}/-/{name}-{version}.tgz"] = data
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(data).digest()).decode()
        dist = {"tarball": self.url + path, "integrity": integrity, "shasum": hashlib.sha1(data).hexdigest()}
        page = json.loads(self.files.get(f"/{name}", '{"versions": {}}'))
        page["versions"][version] = manifest | {"dist": dist}
        self.files[f"/{name}"] = json.dumps(page | {"name": name, "dist-tags": {"latest": version}}).encode()

    def add_crate(self, name, version):
        manifest = f'[package]\nname = "{name}"\nversion = "{version}"\n'
        top, code = f"{name}-{version}", f'pub const V: &str = "{version}";'
        data = self.files[f"/dl/{name}/{version}/download"] = tarred(
            {f"{top}/Cargo.toml": manifest, f"{top}/src/lib.rs": code}
        )
        self.files["/config.json"] = json.dumps({"dl": f"{self.url}/dl"}).encode()
        row = {"name": name, "vers": version, "deps": [], "features": {}, "cksum": hashlib.sha256(data).hexdigest()}
        page = f"/{name[:2]}/{name[2:4]}/{name}"
        self.files[page] = self.files.get(page, b"") + json.dumps(row).encode() + b"\n"

    def add_go_module(self, name, version):
        code, place = f'package dep\nconst V = "{version}"\n', f"/{name}/@v/{version}"
        self.files[f"{place}.info"] = json.dumps({"Version": version}).encode()
        self.files[f"{place}.mod"] = f"module {name}\n".encode()
        top = f"{name}@{version}"
        self.files[f"{place}.zip"] = zipped({f"{top}/go.mod": f"module {name}\n", f"{top}/dep.go": code})
