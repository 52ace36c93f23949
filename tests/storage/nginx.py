"""A real nginx for a folder, on 127.0.0.1, with and without TLS."""

import contextlib
import os
import shutil
import socket
import subprocess

from support import free_addresses, wait_until

PROGRAM = shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin")


class Nginx:
    """`url` lists no folder, `listing_url` does, and `tls_url` has the `certificate`."""

    def __init__(self, home):
        self.folder, self.certificate, self._log = home / "web", home / "ca.pem", home / "log"
        self.folder.mkdir()
        plain, listing, tls = free_addresses(3)
        self.url, self.listing_url = f"http://{plain}", f"http://{listing}"
        self.tls_url = f"https://{tls}"
        _make_certificates(home)
        folders = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        (home / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid {home}/pid; error_log {home}/errors;
            events {{}}
            http {{
                {" ".join(f"{name}_temp_path {home}/{name};" for name in folders)}
                access_log {self._log};
                root {self.folder};
                gzip on; gzip_types *;
                server {{ listen {plain}; }}
                server {{ listen {listing}; autoindex on; }}
                server {{
                    listen {tls} ssl;
                    ssl_certificate {home}/server.pem; ssl_certificate_key {home}/server.key;
                }}
            }}
        """)
        command = [PROGRAM, "-e", home / "errors", "-p", home, "-c", home / "nginx.conf"]
        self._process = subprocess.Popen(command)
        wait_until(lambda: self._process.poll() is not None or _listens(tls))
        assert self._process.poll() is None, (home / "errors").read_text()

    def paths_asked(self):
        return [line.split()[6] for line in self._log.read_text().splitlines() if " HTTP/" in line]

    def close(self):
        self._process.terminate()
        self._process.wait()


def _listens(address):
    with contextlib.suppress(OSError), socket.create_connection(address.split(":")):
        return True
    return False


def _make_certificates(home):
    new = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    for command in (
        f"{new} -subj /CN=tests -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        f"{new} -subj /CN=127.0.0.1 -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(command.split(), cwd=home, check=True, capture_output=True)
