"""Drives a headless Chromium through its DevTools pipe. It can reach no host but a test's own server."""

import base64
import contextlib
import functools
import http.server
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import threading

import pytest

_OWN_SERVER = "test.localhost"
_FLAGS = (
    "--headless",
    "--no-sandbox",  # it has none for root
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    f"--host-resolver-rules=MAP {_OWN_SERVER} 127.0.0.1, MAP * ~NOTFOUND",
    "--no-proxy-server",
    "--remote-debugging-pipe",
)


@contextlib.contextmanager
def serving(folder):
    """Gives the folder's address."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{_OWN_SERVER}:{server.server_port}/"
        finally:
            server.shutdown()


class Browser:
    def __init__(self, folder):
        if not shutil.which("chromium"):
            pytest.fail("there is no Chromium; `scripts/require.sh chromium` installs it", pytrace=False)
        self.events = []
        self._socket, far = socket.socketpair()
        self._socket.settimeout(120)
        self._unread, self._numbers, self._session = b"", itertools.count(1), {}
        with far:
            self._process = subprocess.Popen(
                ["sh", "-c", 'exec chromium "$@" 3<&0 4>&0', "sh", *_FLAGS, f"--user-data-dir={folder}"],
                stdin=far,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"HOME": str(folder)},
                process_group=0,
            )

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._socket.close()

    def open(self, address, width=1100):
        """The page's own policy is lifted, so that it cannot hide a fault in the escaping."""
        self._session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Page.enable")
        self.call("Network.enable")
        self.call("Page.setBypassCSP", enabled=True)
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False
        )
        self.events.clear()
        self.call("Page.navigate", url=address)
        self.evaluate(
            "new Promise(done => document.readyState == 'complete' ? done() : (onload = () => done()))"
        )

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def requests(self):
        return [it["params"]["request"]["url"] for it in self.events if it["method"].endswith("WillBeSent")]

    def screenshot(self, path):
        path.write_bytes(
            base64.b64decode(self.call("Page.captureScreenshot", captureBeyondViewport=True)["data"])
        )

    def call(self, method, **params):
        number = next(self._numbers)
        request = {"id": number, "method": method, "params": params, **self._session}
        self._socket.sendall(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != number:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._socket.recv(1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
