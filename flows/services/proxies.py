"""A site's HTTP proxy is for the world outside. Our own servers are on loopback, which the proxy cannot reach."""

import urllib.request
from urllib.parse import urlsplit

LOOPBACK = ("127.0.0.1", "localhost", "::1")


def loopback_exemption() -> dict[str, str]:
    """Variables that add loopback to the site's `NO_PROXY`. Python's HTTP clients do not exempt it by themselves."""
    proxies = urllib.request.getproxies()
    exempt = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if not proxies or exempt == ["*"]:
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(dict.fromkeys([*exempt, *LOOPBACK])))


def proxy_hint(url: str) -> str:
    """A sentence for an error's message if requests to `url` go through a proxy, with its leading space."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    proxied = parts.scheme in ("http", "https") and (parts.scheme in proxies or "all" in proxies)
    if not proxied or urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return ""
    return f" Requests to it go through a proxy. If they should not, add {parts.hostname} to NO_PROXY."
