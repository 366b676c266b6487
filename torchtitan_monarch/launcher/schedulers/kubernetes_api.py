"""The three calls that the controller makes from its pod, as its ServiceAccount."""

import contextlib
import http.client
import json
import os
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_SECONDS = 30.0


class RefusedError(OSError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Pods:
    """Every failure is an `OSError`."""

    def __init__(self, namespace: str) -> None:
        self._path = f"/api/v1/namespaces/{namespace}/pods"

    def create(self, pod: dict[str, Any], *, dry_run: bool = False) -> None:
        query = {"fieldValidation": "Strict", **({"dryRun": "All"} if dry_run else {})}
        self._call("POST", f"?{urlencode(query)}", pod)

    def list(self, selector: str) -> dict[str, dict[str, Any]]:
        items = self._call("GET", f"?{urlencode({'labelSelector': selector})}")["items"]
        return {pod["metadata"]["name"]: pod for pod in items}

    def delete(self, name: str) -> None:
        try:
            self._call("DELETE", f"/{name}")
        except RefusedError as error:
            if error.status != http.client.NOT_FOUND:
                raise

    def _call(self, method: str, suffix: str, body: dict[str, Any] | None = None) -> Any:
        connection = http.client.HTTPSConnection(
            os.environ["KUBERNETES_SERVICE_HOST"],
            int(os.environ["KUBERNETES_SERVICE_PORT"]),
            timeout=_TIMEOUT_SECONDS,
            context=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt"),
        )
        token = (_ACCOUNT / "token").read_text().strip()  # The kubelet replaces it every hour.
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        try:
            with contextlib.closing(connection):
                connection.request(method, self._path + suffix, json.dumps(body) if body else None, headers)
                response = connection.getresponse()
                reply = json.load(response)
        except (http.client.HTTPException, ValueError) as error:
            raise OSError(f"the API server's answer is unreadable ({error})") from error
        if response.status >= http.client.BAD_REQUEST:
            raise RefusedError(response.status, reply.get("message", response.reason))
        return reply
