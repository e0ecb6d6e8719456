"""Headless Chromium and Firefox, driven by their own protocols, so that keys and clicks are real ones."""

import base64
import json
import os
import select
import shutil
import socket
import subprocess
import time

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --remote-debugging-pipe""".split()
KEY_CODES = {"Enter": 13, "Tab": 9, "Escape": 27}
WEBDRIVER_KEYS = {"Tab": 4, "Enter": 6, "Shift": 8, "Escape": 12, "End": 16, "Home": 17}
WEBDRIVER_KEYS |= {"ArrowLeft": 18, "ArrowUp": 19, "ArrowRight": 20, "ArrowDown": 21}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "The browser does not get there."
        time.sleep(0.02)


class Browser:
    """One tab. Subclasses give `visit`, `js`, `press`, `type`, `mouse`, `wheel`, `_resize`, `_png` and `close`."""

    programs = ()
    pages = 0

    @classmethod
    def start(cls, folder):
        """None if it is not installed."""
        program = next(filter(None, map(shutil.which, cls.programs)), None)
        if program is None or os.name != "posix":
            return None
        made = cls(program, folder)
        made.folder = folder
        return made

    def open(self, html):
        self.pages += 1
        (path := self.folder / f"{self.pages}.html").write_text(html, encoding="utf-8")
        self.visit(path.as_uri())
        self.until(f"location.href === {json.dumps(path.as_uri())} && document.readyState === 'complete'")

    def until(self, condition):
        wait_for(lambda: self.js(condition))

    def resize(self, width, height):
        self._resize(width, height)
        self.until(f"innerWidth === {width}")
        self.js("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(() => done(1))))")

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self._png()))

    def texts(self, selector):
        return self.js(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.textContent)")

    def details(self):
        return {"": self.texts("h1")[0], **dict(zip(*(self.texts(f"#details {t}") for t in ("dt", "dd")), strict=True))}

    def find(self, query):
        self.press("/")
        self.type(query)
        self.press("Enter", "Escape")

    def box(self, selector):
        return self.js(f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().toJSON()")

    def shows(self, selector):
        """Whether it is on the canvas whole."""
        inner, outer = self.box(selector), self.box("#canvas")
        return all(outer[a] <= inner[a] and inner[b] <= outer[b] for a, b in (("left", "right"), ("top", "bottom")))

    def click(self, selector, times=1):
        box = self.box(selector)
        middle = round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2)
        self.mouse(middle, middle, times)


class Chromium(Browser):
    """By the DevTools protocol, over a pipe."""

    programs = ("chromium", "chromium-browser", "google-chrome")

    def __init__(self, program, folder):
        self._buffer, self._count, self._session, self.events = b"", 0, {}, []
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        command = [program, *FLAGS, *as_root, f"--user-data-dir={folder / 'profile'}", "about:blank"]
        self._process = subprocess.Popen(
            ["bash", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "bash", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network"):
            self.send(f"{domain}.enable")
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        self._process.communicate(json.dumps({"id": 0, "method": "Browser.close"}).encode() + b"\0", timeout=60)

    def _receive(self):
        while b"\0" not in self._buffer:
            assert select.select([self._process.stdout], [], [], 120)[0], "Chromium does not answer."
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium has exited."
            self._buffer += chunk
        text, self._buffer = self._buffer.split(b"\0", 1)
        self.events.append(message := json.loads(text))
        assert message.get("method") != "Runtime.exceptionThrown", message["params"]["exceptionDetails"]
        return message

    def send(self, method, **params):
        self._count += 1
        message = {"id": self._count, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self._receive()).get("id") != self._count:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def visit(self, address):
        self.events.clear()
        self.send("Page.navigate", url=address)

    def js(self, code):
        reply = self.send("Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def press(self, *keys, shift=False):
        for key in keys:
            text = {"text": "\r"} if key == "Enter" else {"text": key} if len(key) == 1 else {}
            down = {"modifiers": 8 * shift, "windowsVirtualKeyCode": KEY_CODES.get(key, 0), **text}
            self.send("Input.dispatchKeyEvent", type="keyDown", key=key, **down)
            self.send("Input.dispatchKeyEvent", type="keyUp", key=key)

    def type(self, text):
        self.send("Input.insertText", text=text)

    def mouse(self, start, end, times=1):
        steps = [("mousePressed", start), *[("mouseMoved", end)] * (start != end), ("mouseReleased", end)]
        for count in range(1, times + 1):
            for kind, (x, y) in steps:
                self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=count)

    def wheel(self, x, y, pixels):
        self.send("Input.dispatchMouseEvent", type="mouseWheel", x=x, y=y, deltaX=0, deltaY=pixels)

    def _resize(self, width, height):
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def _png(self):
        return self.send("Page.captureScreenshot")["data"]


class Firefox(Browser):
    """By Marionette, on a port that it picks."""

    programs = ("firefox", "firefox-esr")

    def __init__(self, program, folder):
        (profile := folder / "profile").mkdir()
        settings = {"marionette.port": 0, "network.dns.disabled": True, "network.captive-portal-service.enabled": False}
        (profile / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in settings.items()))
        command = [program, "--headless", "--marionette", "--no-remote", "--profile", str(profile), "about:blank"]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        port = profile / "MarionetteActivePort"
        wait_for(lambda: port.exists() and port.read_text().strip())
        self._socket = socket.create_connection(("127.0.0.1", int(port.read_text())), timeout=120)
        self._stream = self._socket.makefile("rb")
        self._receive()
        self.send("NewSession")

    def close(self):
        self._stream.close()
        self._socket.close()
        self._process.terminate()
        self._process.wait(60)

    def _receive(self):
        size = b""
        while (digit := self._stream.read(1)) != b":":
            assert digit, "Firefox has exited."
            size += digit
        return json.loads(self._stream.read(int(size)))

    def send(self, command, **params):
        message = json.dumps([0, 1, f"WebDriver:{command}", params]).encode()
        self._socket.sendall(b"%d:%s" % (len(message), message))
        _, _, error, result = self._receive()
        assert error is None, error
        return result and result.get("value")

    def _act(self, kind, actions):
        self.send("PerformActions", actions=[{"type": kind, "id": kind, "actions": actions}])

    def visit(self, address):
        self.send("Navigate", url=address)

    def js(self, code):
        return self.send("ExecuteScript", script=f"return {code}", args=[])

    def press(self, *keys, shift=False):
        actions = [(kind, key) for key in keys for kind in ("keyDown", "keyUp")]
        actions = [("keyDown", "Shift"), *actions, ("keyUp", "Shift")] if shift else actions
        codes = {name: chr(0xE000 + code) for name, code in WEBDRIVER_KEYS.items()}
        self._act("key", [{"type": kind, "value": codes.get(key, key)} for kind, key in actions])

    def type(self, text):
        self.press(*text)

    def mouse(self, start, end, times=1):
        first, last = ({"type": "pointerMove", "x": x, "y": y, "duration": 0} for x, y in (start, end))
        down, up = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        self._act("pointer", [first, *[down, *[last] * (start != end), up] * times])
        self.send("ReleaseActions")

    def wheel(self, x, y, pixels):
        self._act("wheel", [{"type": "scroll", "x": x, "y": y, "deltaX": 0, "deltaY": pixels}])

    def _resize(self, width, height):
        frame = self.js("[outerWidth - innerWidth, outerHeight - innerHeight]")
        self.send("SetWindowRect", width=width + frame[0], height=height + frame[1])

    def _png(self):
        return self.send("TakeScreenshot", full=False)
