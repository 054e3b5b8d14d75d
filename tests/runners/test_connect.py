import hashlib
import json
import os
import socket
import struct

import pytest

from builder.engine.choice import open_docker
from builder.engine.docker import connection, sdk
from builder.errors import EnvironmentFault
from tests.support.servers import serving


def ping():
    with open_docker() as engine:
        engine.api.ping()
        return engine


@pytest.mark.engine
def test_the_current_context_is_used(engine, tmp_path, monkeypatch):
    meta = tmp_path / "contexts/meta" / hashlib.sha256(b"mine").hexdigest()
    meta.mkdir(parents=True)
    (meta / "meta.json").write_text(
        json.dumps({"Name": "mine", "Metadata": {}, "Endpoints": {"docker": {"Host": sdk.users_host()}}})
    )
    (tmp_path / "config.json").write_text('{"currentContext": "mine"}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    assert ping().private_host is None


def test_an_engine_that_the_user_named_is_never_replaced_by_a_private_one(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(EnvironmentFault, match="does not answer"):
        ping()


@pytest.mark.parametrize(("socket_exists", "fix"), [(True, "usermod -aG docker"), (False, "systemctl start docker")])
def test_a_user_who_is_not_root_gets_the_exact_fix(tmp_path, monkeypatch, socket_exists, fix):
    monkeypatch.setattr(sdk, "DEFAULT_HOST", f"unix://{tmp_path}/sock")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/sock")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    monkeypatch.setattr(connection.shutil, "which", lambda *_, **__: "/usr/sbin/dockerd")
    if socket_exists:
        (tmp_path / "sock").touch()
    with pytest.raises(EnvironmentFault, match=fix):
        ping()


def test_output_that_arrives_with_the_headers_is_not_lost():
    frames = struct.pack(">BxxxL3sBxxxL1s", 1, 3, b"out", 2, 1, b"e")

    def answer_at_once(request):
        request.rfile.read(int(request.headers["Content-Length"]))
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: application/vnd.docker.raw-stream\r\n\r\n" + frames)
        request.close_connection = True

    with serving(answer_at_once) as address, sdk.APIClient(f"tcp://{address}", version="1.41") as api:
        assert list(sdk.execution_output(api, "id")) == [(False, b"out"), (True, b"e")]


def test_a_slow_engine_is_not_replaced_by_a_private_one(tmp_path, monkeypatch):
    monkeypatch.setattr(sdk, "DEFAULT_HOST", f"unix://{tmp_path}/s")
    monkeypatch.setattr(sdk, "_PING_SECONDS", 0.1)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/s")
    silent = socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX)
    with silent, pytest.raises(EnvironmentFault, match="does not answer"):
        ping()
