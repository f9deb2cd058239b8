"""The binary, the repository, and HTTP calls."""

import json
import os
import ssl
import urllib.request
from pathlib import Path

MILLRACE = Path(os.environ["MILLRACE"]).resolve()
DEPLOY = Path(__file__).resolve().parents[3] / "deploy"


def fetch(url: str, tls: ssl.SSLContext | None = None) -> str | None:
    """The body of a good answer."""
    handlers = [urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)]
    try:
        with urllib.request.build_opener(*handlers).open(url, timeout=10) as answer:
            return answer.read().decode()
    except OSError:
        return None


def fetch_json(url: str) -> dict:
    return json.loads(fetch(url) or "{}")
