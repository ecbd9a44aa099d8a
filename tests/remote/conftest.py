import subprocess

import corpora
import pytest
import s3_server
import servers
from pyarrow import fs
from s3_server import KEYS


@pytest.fixture
def setenv(monkeypatch):
    """setenv(**variables): an empty value removes one."""

    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
            if value == "":
                monkeypatch.delenv(name)

    return set_all


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A folder with a subfolder for each format. It is also the hub's `lab/corpus`."""
    folder = tmp_path_factory.mktemp("corpus")
    corpora.write_all(folder)
    return folder


@pytest.fixture(autouse=True)
def server(tmp_path, corpus, setenv):
    """Serves `tmp_path`. Every test has it, as it stands in for each cloud and metadata service."""
    server, storage = (servers.Server(tmp_path, page_size=2) for _ in range(2))
    server.storage = storage
    (tmp_path / "lab").mkdir()
    for link in ("bucket", "lab/corpus"):
        subprocess.run(["cp", "-al", corpus, tmp_path / link], check=True)
    setenv(**servers.environment(server.url, tmp_path / "home"))
    yield server
    server.close()
    storage.close()


def pytest_itemcollected(item):
    # The S3 server is installed from a package registry.
    if "seaweed" in item.fixturenames:
        item.add_marker(pytest.mark.network)


@pytest.fixture(scope="session")
def seaweed(corpus):
    """A real S3 server that checks signatures, with the corpus in its bucket `real`."""
    if not (weed := s3_server.program()):
        pytest.skip("micromamba or conda is needed to install SeaweedFS")
    with s3_server.serve(weed) as (url, store):
        store.create_dir("real")
        fs.copy_files(str(corpus), "real", destination_filesystem=store)
        yield url, store


@pytest.fixture
def s3(seaweed, setenv):
    """The real server as pyarrow's file system, with its address and keys in the environment."""
    url, store = seaweed
    setenv(AWS_ENDPOINT_URL=url, **KEYS)
    return store
