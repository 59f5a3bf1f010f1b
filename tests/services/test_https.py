"""A web server with a certificate."""

import ssl
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import trustme

import sepdask as sd


def test_a_server_that_is_not_trusted_is_named_as_such():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with pytest.raises(sd.InputError, match=r"not trusted.*SSL_CERT_FILE"):
                sd.open_image(f"https://127.0.0.1:{server.server_port}/a.tif")
        finally:
            server.shutdown()
