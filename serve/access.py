"""Who may use the server: the API key, and which web pages."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import Request

from heedful.model.errors import InputError

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(:[0-9]+)?")


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)  # what every client must present, if anything
    origins: Sequence[str] = ()  # the other sites whose pages may call the server, or "*"
    host: str = "127.0.0.1"  # the address that the server listens on

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise InputError("--api-key must be visible ASCII characters, at least one, with no space")
        object.__setattr__(self, "origins", tuple(map(_as_browsers_spell, self.origins)))

    @property
    def local(self) -> bool:
        """Whether only this machine can connect."""
        address = _address(self.host)
        return address.is_loopback if address else self.host.lower() == "localhost"

    def check_key(self, request: Request, own: object = None) -> None:
        """The key may come as a bearer token, or in a field of the route's `own`."""
        if self.api_key is None:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        for given in token.strip() if scheme.lower() == "bearer" else None, own:
            if isinstance(given, str) and given.isascii() and hmac.compare_digest(given, self.api_key):
                return
        message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def check_page(self, request: Request) -> None:
        """Refuse what a foreign web page sends through its visitor's browser.

        Browsers put the page's Origin on every POST, forms included, and a page can't forge it. But a page can point
        its own name at this address (DNS rebinding), so an Origin that equals the Host needs a name that is ours.
        """
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if "*" in self.origins or origin in self.origins:
            return
        if origin is None:
            if self.local and "." in host and not self._is_ours(host, request):  # a public name has a dot
                raise HTTPException(403, f"Host: to be reached as {host[:80]}, serve with --api-key or --allow-origin")
            return
        scheme, _, place = origin.partition("://")
        behind_tls = scheme == "https" and request.headers.get("sec-fetch-site") == "same-origin"  # can't be rebound
        if not (behind_tls or (place == host and self._is_ours(host, request))):
            raise HTTPException(403, f"Origin: pages of {origin[:80]} may not call this server; see --allow-origin")

    def _is_ours(self, host: str, request: Request) -> bool:
        """Whether no stranger can have pointed `host` here, or would gain anything by it."""
        if self.api_key is not None:
            return True
        name, (address, _) = _name(host), request.scope.get("server") or ("", 0)
        named = {"localhost", self.host.lower(), socket.gethostname().lower(), address, *map(_name, self.origins)}
        return name in named or name.endswith(".localhost") or _address(name) is not None


def _as_browsers_spell(origin: str) -> str:
    spelt = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower().rstrip("/"))
    if spelt != "*" and not _ORIGIN.fullmatch(spelt):
        raise InputError(f"--allow-origin: expected an origin such as https://example.org:3000, or *; got {origin!r}")
    return spelt


def _name(place: str) -> str:
    """An origin or a Host header, without scheme and port."""
    return re.sub(r":[0-9]*$", "", place.rpartition("://")[2]).strip("[]")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
