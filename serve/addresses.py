"""Writing network addresses. The command line imports this, so it stays light."""


def authority(host: str, port: int) -> str:
    """`host:port`, as in a URL: an IPv6 address goes in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
