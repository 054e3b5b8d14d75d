"""HTTP servers on loopback."""

import base64
import hashlib
import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

from packaging.utils import canonicalize_name


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def has_login(self, username, password):
        expected = "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()
        return self.headers.get("Authorization") == expected

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        """Clients that hang up are part of the tests."""


@contextmanager
def serving(handle, tls=None):
    """HOST:PORT of a server that passes every request to `handle(request)`."""
    methods = {f"do_{method}": lambda self: handle(self) for method in ("GET", "HEAD", "POST", "PUT", "PATCH")}
    with _Server(("127.0.0.1", 0), type("Serving", (Handler,), methods)) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def package_index(folder, login=None, digest=lambda path: hashlib.sha256(path.read_bytes()).hexdigest()):
    """The address of an index of the files in `folder`. Each subfolder is an index too, at ADDRESS/NAME."""

    def handle(request):
        path = folder / unquote(request.path).strip("/")
        if login and not request.has_login(*login):
            return request.reply(401, headers={"WWW-Authenticate": 'Basic realm="index"'})
        if path.is_file():
            request.reply(200, headers={"Content-Length": path.stat().st_size})
            if request.command == "GET":
                with path.open("rb") as file:
                    shutil.copyfileobj(file, request.wfile, 1 << 20)
            return None
        files = [file for file in sorted(path.parent.glob("*-*")) if _project_of(file) == path.name]
        links = "".join(f'<a href="../{quote(file.name)}#sha256={digest(file)}">{file.name}</a>' for file in files)
        return request.reply(200 if files else 404, links.encode(), {"Content-Type": "text/html"})

    folder.mkdir(parents=True, exist_ok=True)
    with serving(handle) as address:
        yield f"http://{address}"


@contextmanager
def dated_index(folder, times):
    """An index that says when each file was uploaded. `times` is by the start of a name, and the rest are old."""

    def entry(file):
        time = next((time for start, time in times.items() if file.name.startswith(start)), "2020-01-01T00:00:00Z")
        return {"filename": file.name, "url": f"{files}/{quote(file.name)}", "hashes": {}, "upload-time": time}

    def handle(request):
        listed = [entry(file) for file in folder.glob("*-*") if _project_of(file) == request.path.strip("/")]
        kind = {"Content-Type": "application/vnd.pypi.simple.v1+json"}
        return request.reply(200, json.dumps({"files": listed}).encode(), kind)

    with package_index(folder) as files, serving(handle) as address:
        yield f"http://{address}"


def _project_of(file):
    return canonicalize_name(file.name.partition("-")[0])
