"""The three calls that the controller makes from its pod, as its ServiceAccount."""

import contextlib
import http.client
import json
import os
import random
import ssl
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_SECONDS = 30.0
_BACKOFF_SECONDS = (0.5, 1.0, 2.0, 4.0)
_MAX_WAIT_SECONDS = 60.0


class KubernetesApiError(OSError):
    def __init__(self, status: int, message: str, retry_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.status, self.retry_seconds = status, retry_seconds


def will_pass(error: OSError) -> bool:
    """Whether the API server is busy or away. Any other refusal would only be repeated."""
    if not isinstance(error, KubernetesApiError):
        return True
    busy = (http.client.REQUEST_TIMEOUT, http.client.TOO_MANY_REQUESTS)
    return error.status in busy or error.status >= http.client.INTERNAL_SERVER_ERROR


class PodApi:
    """Every failure is an `OSError`. One that will pass is first tried again, a few times."""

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
        except KubernetesApiError as error:
            if error.status != http.client.NOT_FOUND:
                raise

    def _call(self, method: str, suffix: str, body: dict[str, Any] | None = None) -> Any:
        for seconds in _BACKOFF_SECONDS:
            try:
                return self._call_once(method, suffix, body)
            except OSError as error:
                # A timeout has had its wait, and more of them would hold up the end of a job for minutes.
                if isinstance(error, TimeoutError) or not will_pass(error):
                    raise
                asked = error.retry_seconds if isinstance(error, KubernetesApiError) else 0.0
                time.sleep(min(_MAX_WAIT_SECONDS, max(asked, seconds * random.uniform(1, 1.5))))
        return self._call_once(method, suffix, body)

    def _call_once(self, method: str, suffix: str, body: dict[str, Any] | None) -> Any:
        connection = _connect()
        token = (_ACCOUNT / "token").read_text().strip()  # The kubelet replaces it every hour.
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        try:
            with contextlib.closing(connection):
                connection.request(method, self._path + suffix, json.dumps(body) if body else None, headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
            if response.status < http.client.BAD_REQUEST:
                return json.loads(text)
        except (http.client.HTTPException, ValueError) as error:
            raise OSError(f"the API server's answer is unreadable ({error})") from error
        message = text.strip()[:200] or response.reason  # A 429 and a proxy's errors are not JSON.
        with contextlib.suppress(ValueError, LookupError, TypeError):
            message = json.loads(text)["message"]
        wait = response.getheader("Retry-After", "")
        raise KubernetesApiError(response.status, message, int(wait) if wait.isdecimal() else 0)


def _connect() -> http.client.HTTPConnection:
    return http.client.HTTPSConnection(
        os.environ["KUBERNETES_SERVICE_HOST"],
        int(os.environ["KUBERNETES_SERVICE_PORT"]),
        timeout=_TIMEOUT_SECONDS,
        context=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt"),
    )
