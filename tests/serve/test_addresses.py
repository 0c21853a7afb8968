from urllib.parse import urlsplit

import pytest

from heedful.serve.addresses import authority


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1"])
def test_a_url_gives_the_host_and_the_port_back(host):
    url = urlsplit(f"http://{authority(host, 8000)}")
    assert (url.hostname, url.port) == (host, 8000)
