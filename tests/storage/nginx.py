"""Runs a real nginx for a folder, on 127.0.0.1, with and without TLS."""

import os
import shutil
import socket
import subprocess

from support import free_addresses, wait_until

NGINX_PROGRAM = shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
_TEMPORARY_FOLDERS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


class Nginx:
    """An nginx process that serves `folder` at three addresses.

    Attributes:
        url: Refuses to list folders.
        listing_url: Answers for a folder with an index page.
        tls_url: Uses TLS, with a certificate signed by the authority in the file `certificate`.
    """

    def __init__(self, home):
        self.folder = home / "web"
        self.folder.mkdir()
        self.certificate = home / "ca.pem"
        self._access_log = home / "log"
        error_log = home / "errors"
        plain_address, listing_address, tls_address = free_addresses(3)
        self.url = f"http://{plain_address}"
        self.listing_url = f"http://{listing_address}"
        self.tls_url = f"https://{tls_address}"

        _make_certificates(home)
        temp_paths = " ".join(f"{name}_temp_path {home}/{name};" for name in _TEMPORARY_FOLDERS)
        config = home / "nginx.conf"
        config.write_text(f"""
            daemon off; master_process off; pid {home}/pid; error_log {error_log};
            events {{}}
            http {{
                {temp_paths}
                access_log {self._access_log};
                root {self.folder};
                gzip on; gzip_types *;
                server {{ listen {plain_address}; }}
                server {{ listen {listing_address}; autoindex on; }}
                server {{
                    listen {tls_address} ssl;
                    ssl_certificate {home}/server.pem; ssl_certificate_key {home}/server.key;
                }}
            }}
        """)
        self._process = subprocess.Popen([NGINX_PROGRAM, "-e", error_log, "-p", home, "-c", config])
        wait_until(lambda: self._process.poll() is not None or _is_listening(tls_address))
        assert self._process.poll() is None, error_log.read_text()

    def requested_paths(self):
        path_column = 6
        lines = self._access_log.read_text().splitlines()
        return [line.split()[path_column] for line in lines if " HTTP/" in line]

    def close(self):
        self._process.terminate()
        self._process.wait()


def _is_listening(address):
    try:
        socket.create_connection(address.split(":")).close()
    except OSError:
        return False
    return True


def _make_certificates(home):
    """Write an authority's certificate, ca.pem, and one for 127.0.0.1 that it has signed."""
    new = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    for_authority = f"{new} -subj /CN=tests -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign"
    for_server = (
        f"{new} -subj /CN=127.0.0.1 -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    for command in (for_authority, for_server):
        subprocess.run(command.split(), cwd=home, check=True, capture_output=True)
