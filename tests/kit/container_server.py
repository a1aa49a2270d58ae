"""container_server.py TITLE MIB [PORT]: a stand-in that starts as a server in a container does.

It makes a context and allocates at once, and ends if that fails. It then takes a stand-in's orders
on a socket in the simulation, answers health checks on PORT, and frees its memory on SIGTERM.
"""

import http.server
import json
import os
import signal
import socketserver
import sys
import threading
from pathlib import Path

from ckpttui.demo import standin

title, mib, *port = sys.argv[1:]
card = Path(os.environ["CKPTTUI_SIMULATION"])
for name in ("ctl", "-uvm", "0"):
    if not (node := card / "dev" / f"nvidia{name}").exists():
        node.write_bytes(bytes(4096))
(orders_read, orders_write), (answers_read, answers_write) = os.pipe(), os.pipe()
sys.stdin, sys.stdout = os.fdopen(orders_read), os.fdopen(answers_write, "w")
orders, answers = os.fdopen(orders_write, "w"), os.fdopen(answers_read)
one_at_a_time = threading.Lock()


def exchange(message):
    with one_at_a_time:
        print(json.dumps(message), file=orders, flush=True)
        return json.loads(answers.readline())


class Orders(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(json.dumps(exchange(json.loads(self.rfile.readline()))).encode() + b"\n")


class Health(http.server.BaseHTTPRequestHandler):
    checks = 0

    def do_GET(self):
        Health.checks += self.path == "/health"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(Health.checks).encode())

    def log_message(self, *_):
        pass


def serve():
    start = {"size": 1 << 20, "gpu": 0, "counter": False, "tidy": False, "progress": "init only"}
    exchange({"directory": str(card), "title": title, **start})
    for order in ({"do": "make context"}, {"do": "allocate", "mib": int(mib)}):
        if result := exchange(order):
            print(f"{order} failed with {result}", file=sys.stderr, flush=True)
            os._exit(1)
    if port:
        health = socketserver.TCPServer(("", int(port[0])), Health)
        threading.Thread(target=health.serve_forever, daemon=True).start()
    (path := card / "slots" / f"{title}.socket").unlink(missing_ok=True)
    socketserver.ThreadingUnixStreamServer(str(path), Orders).serve_forever()


def clean_up():
    result = exchange({"do": "free"})
    (card / "slots" / f"{title}.ended").write_text(str(result))
    os._exit(0)


signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=clean_up).start())
threading.Thread(target=serve, daemon=True).start()
standin.main()
