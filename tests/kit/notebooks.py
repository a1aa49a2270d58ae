"""A real Jupyter server on a Unix socket, and a client that runs cells as a browser does."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import websocket
from helpers import eventually

_TOKEN = uuid.uuid4().hex
_HEADERS = {"Authorization": f"token {_TOKEN}"}


@contextmanager
def jupyter_server(variables):
    """The server and its kernels get `variables`, and can import `notebook_gpu`."""
    with ExitStack() as cleanup:
        directory = cleanup.enter_context(tempfile.TemporaryDirectory())  # short, for sockets
        environment = os.environ | variables | {"HOME": directory, "JUPYTER_TOKEN": _TOKEN}
        environment["PYTHONPATH"] = str(Path(__file__).parent)
        del environment["PYTEST_CURRENT_TEST"]  # with it, ipykernel would not capture stderr
        options = [f"--sock={directory}/socket", "--allow-root", "--KernelManager.transport=ipc"]
        process = subprocess.Popen(
            [sys.executable, "-m", "jupyter_server", *options], cwd=directory, env=environment
        )
        cleanup.callback(process.wait)
        cleanup.callback(process.terminate)
        eventually(lambda: os.path.exists(f"{directory}/socket") or process.poll())
        yield Server(f"{directory}/socket", cleanup)


class Server:
    def __init__(self, address, cleanup):
        self._address, self._cleanup = address, cleanup

    def open(self, path):
        session = {"path": path, "name": path, "type": "notebook", "kernel": {"name": "python3"}}
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = self._connect()
            connection.request("POST", "/api/sessions", json.dumps(session), _HEADERS)
            kernel = json.load(connection.getresponse())["kernel"]["id"]
        channel = websocket.create_connection(
            f"ws://localhost/api/kernels/{kernel}/channels", header=_HEADERS, socket=self._connect()
        )
        self._cleanup.callback(channel.shutdown)
        return Notebook(channel)

    def _connect(self):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(60)
        connection.connect(self._address)
        return connection


class Notebook:
    def __init__(self, channel):
        self._channel = channel
        self.pid = int(self.run("import os; os.getpid()"))

    def run(self, code):
        """Returns all of the cell's output."""
        return "".join(self.start(code))

    def start(self, code):
        """Returns an iterator over the cell's outputs, which ends with the cell."""
        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "version": "5.3"}
        request = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
        self._channel.send(json.dumps(request | {"content": {"code": code, "silent": False}}))
        return self._outputs(header["msg_id"])

    def _outputs(self, cell):
        while True:
            message = json.loads(self._channel.recv())
            if message["parent_header"].get("msg_id") != cell:
                continue
            match message["msg_type"], message["content"]:
                case ("stream", {"text": text}) | (_, {"data": {"text/plain": text}}):
                    yield text
                case "error", {"traceback": lines}:
                    raise AssertionError("\n".join(lines))
                case "status", {"execution_state": "idle"}:
                    return
