"""Runs a command beside a server that refuses each request and notes it in a file: `tracker_server.py FILE CMD...`.

It must be started in a network namespace of its own, so that nothing can leave the machine.
"""

import http.server
import subprocess
import sys
import threading

from loopback import bring_up

PORT = 8123


class Handler(http.server.BaseHTTPRequestHandler):
    def note(self):
        with open(sys.argv[1], "a") as notes:
            print(self.command, self.path, file=notes)
        self.send_response(404 if self.command in ("GET", "HEAD") else 403)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = note

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    bring_up()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.exit(subprocess.call(sys.argv[2:]))
