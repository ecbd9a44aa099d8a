"""SeaweedFS on loopback: a real S3 server that checks signatures."""

import contextlib
import os
import socket
import subprocess
import tempfile
from urllib.request import ProxyHandler, Request, build_opener

import support
from pyarrow import fs

KEYS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret"}


def program():
    """Its path, or "" if it cannot be installed."""
    return support.run(support.ROOT / "scripts/s3-server").stdout.strip()


def free_ports(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [it.getsockname()[1] for it in sockets]


def answers(url):
    with contextlib.suppress(OSError):
        return build_opener(ProxyHandler({})).open(Request(f"{url}/healthz")).status == 200


@contextlib.contextmanager
def serve(weed):
    """Its address, and itself as pyarrow's file system."""
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    url = f"http://127.0.0.1:{ports['s3.port']}"
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256"),
            *("-volume.max=64", "-s3", "-s3.port.iceberg=0"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        env, quiet = KEYS | {"HOME": folder, "TMPDIR": folder}, subprocess.DEVNULL
        with subprocess.Popen(command, env=env, cwd=folder, stdout=quiet, stderr=quiet) as process:
            try:
                support.wait_until(lambda: answers(url), pause=0.1)
                os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
                store = fs.S3FileSystem(
                    access_key=KEYS["AWS_ACCESS_KEY_ID"],
                    secret_key=KEYS["AWS_SECRET_ACCESS_KEY"],
                    region="us-east-1",
                    endpoint_override=url,
                    allow_bucket_creation=True,
                )
                yield url, store
            finally:
                # It takes half a minute to end by itself.
                process.kill()
