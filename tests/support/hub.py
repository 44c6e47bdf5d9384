"""A stand-in for the Hugging Face Hub, on loopback. It speaks just enough of the protocol for an upload."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_stand_in"


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.created, self.files, self.refuses_commits = [], {}, False
        self.is_private = None  # while the repository does not exist
        self.role_in_lab = "write"
        self.token_rights = {"role": "write"}
        self.token_checks = 0
        self.failures = []  # the statuses with which the next token checks fail
        self.environment = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HOME": home}
        threading.Thread(target=self.serve_forever, daemon=True).start()


class UsesHub:
    """huggingface_hub reads its environment on import, which for a forked rank is already past."""

    def __init__(self, url):
        self.url = url

    def install(self, rank):
        from huggingface_hub import constants

        constants.ENDPOINT, constants.HF_HUB_OFFLINE, constants.HF_HUB_DISABLE_XET = self.url, False, True
        constants.HF_HUB_DISABLE_TELEMETRY = True


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.token_checks += "whoami" in self.path
        if self.server.failures:
            self._answer({"error": "try later"}, self.server.failures.pop(0))
        elif "/tree/" in self.path:
            self._answer([{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in self.server.files])
        elif "/api/models/" in self.path and self.server.is_private is None:
            self._answer({"error": "not found"}, 404)
        elif "/api/models/" in self.path:
            siblings = [{"rfilename": name} for name in self.server.files]
            self._answer({"id": "tester/model", "private": self.server.is_private, "siblings": siblings})
        else:
            auth = {"accessToken": self.server.token_rights}
            self._answer(
                {"name": "tester", "orgs": [{"name": "lab", "roleInOrg": self.server.role_in_lab}], "auth": auth}
            )

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("/repos/create"):
            self.server.created.append(json.loads(body))
            self._answer({"url": f"{self.server.url}/tester/{json.loads(body)['name']}"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self._answer(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        elif "/commit/" in self.path and self.server.refuses_commits:
            self._answer({"error": "over quota"}, 403)
        elif "/commit/" in self.path:
            entries = [json.loads(line) for line in body.splitlines()]
            for entry in entries:
                if entry["key"] == "deletedFile":
                    del self.server.files[entry["value"]["path"]]
            files = [entry["value"] for entry in entries if entry["key"] == "file"]
            self.server.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self._answer({"commitUrl": f"{self.server.url}/tester/model/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self._answer({})

    def _answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status if self.headers.get("Authorization") == f"Bearer {TOKEN}" else 401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
