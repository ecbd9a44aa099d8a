"""Hub names, against a hub on loopback, with the settings that `huggingface_hub` honours."""

import hashlib
import json
import os
import select
import shutil
import socket
import ssl
import struct
import sys
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import chats
import pytest
import support
import trustme

COMMIT = "c0ffee" * 6 + "abcd"
SETTINGS = ("HF_", "HUGGING", "TRANSFORMERS_", "SSL_CERT_", "REQUESTS_CA", "CURL_CA")


class Hub(BaseHTTPRequestHandler):
    """Serves `lab/model`. Like some mirrors, it names the commit only in answer to HEAD."""

    def do_HEAD(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers["Authorization"]))
        model, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        file, headers = hub.folder / name, {"X-Repo-Commit": COMMIT}
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {})
        if self.path.startswith("/api/"):
            return self.answer(200, {}, json.dumps(self.describe()).encode())
        if hub.fault:
            return self.answer(hub.fault, hub.fault_headers)
        mishap = hub.mishaps.pop(0) if hub.mishaps else None
        if mishap == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return self.connection.close()
        if mishap == "cut":
            return self.wfile.write(b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"model"')
        if mishap:
            return self.answer(*mishap)
        if model != "/lab/model" or revision not in ("main", "v1", "refs%2Fpr%2F1", COMMIT):
            return self.answer(404, {})
        if not file.exists():
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        if hub.storage:
            return self.answer(302, headers | {"Location": hub.storage + self.path})
        headers["ETag"] = f'"{hashlib.sha1(file.read_bytes()).hexdigest()}"'
        return self.answer(200, headers if self.command == "HEAD" else {}, file.read_bytes())

    do_GET = do_HEAD

    def describe(self):
        """What `snapshot_download` asks of the API: the commit, and the list of its files."""
        if "/tree/" not in self.path:
            return {"id": "lab/model", "sha": COMMIT}
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        return [
            {"type": "file", "path": name, "size": len(it), "oid": hashlib.sha1(it).hexdigest()}
            for name, it in files.items()
        ]

    def do_CONNECT(self):
        """As a proxy: every tunnel leads to `target`."""
        self.server.requests.append((self.command, self.path, None))
        with socket.create_connection(self.server.target.server_address) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {self.connection: far, far: self.connection}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body), "Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def start_hub(numbers):
    servers = []

    def start(token=None, storage=None, authority=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
        server.folder, server.requests, server.token, server.storage = numbers, [], token, storage
        # A fault is the status of every answer. A mishap befalls one request; None spares one.
        server.fault, server.fault_headers, server.mishaps = None, {"Retry-After": 0}, []
        server.url = f"http{'s' if authority else ''}://127.0.0.1:{server.server_port}"
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def environment(tmp_path):
    """Hub settings of the test's own: nothing of the machine's, and an empty cache."""
    ours = [it for it in os.environ if it.startswith(SETTINGS) or it.lower().endswith("_proxy")]
    return dict.fromkeys(ours, "") | {"HF_HOME": tmp_path / "home"}


@pytest.fixture
def preview(tmp_path, environment):
    """preview(hub, **variables): None if the tokenizer worked, else the error."""
    data = support.write_jsonl(tmp_path / "data.jsonl", ["5 6"])

    def run(hub, name="lab/model", status=0, **variables):
        env = environment | {"HF_ENDPOINT": hub.url} | variables
        arguments = ("preview", data, "--tokenizer", name, "--seq-len=4", "--json")
        done = support.cli(*arguments, env=env, status=status)
        if status == 0:
            assert json.loads(done.stdout)["rows"][0]["input_ids"] == [5, 6, support.EOS, 0]
        return done.stderr

    return run


@pytest.fixture
def refusal_of(tmp_path, environment):
    """refusal_of(hub, variables, *flags): why the job does not start, or None if it does."""
    plain = support.write_jsonl(tmp_path / "data.jsonl", ["5 6"])

    def run(hub, variables, *flags, data=plain, name="lab/model"):
        env = environment | {"HF_ENDPOINT": hub.url} | variables
        command = (support.EXECUTABLE, "preview", data, "--tokenizer", name, *flags)
        with support.popen(*command, env=env) as process:
            _, said = process.communicate(timeout=support.DEADLINE_S)
        assert process.returncode == (2 if said else 0), said
        return said or None

    return run


@pytest.fixture(params=["offline", "no route"])
def cut_off(request):
    """cut_off(hub): the variables of a machine that has a cache and cannot ask the hub."""

    def cut(hub):
        if request.param == "offline":
            return {"HF_HUB_OFFLINE": "1"}
        hub.shutdown()
        hub.server_close()
        return {}

    return cut


# transformers reads no other file's tokens if the config has this list.
LISTED = {"added_tokens_decoder": {}, "eos_token": "<eos>"}


def with_files(hub, folder, **files):
    """Makes the hub serve a copy of its model, in which each keyword is a JSON file."""
    hub.folder = shutil.copytree(hub.folder, folder)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return hub


def python_download(hub, env):
    code = (
        "from huggingface_hub import hf_hub_download\n"
        "for name in 'tokenizer.json', 'tokenizer_config.json':\n"
        "    print(open(hf_hub_download('lab/model', name)).read())"
    )
    return support.run(sys.executable, "-c", code, env=env | {"HF_ENDPOINT": hub.url}).stdout


def test_a_download_is_cached_for_both_clients(start_hub, preview, environment):
    hub = start_hub()
    preview(hub)
    hub.requests.clear()
    preview(hub)
    preview(hub, HF_HUB_OFFLINE="1")
    assert '"eos_token"' in python_download(hub, environment | {"HF_HUB_OFFLINE": "1"})
    assert hub.requests == []


def test_the_python_clients_cache_serves_without_a_hub(tmp_path, start_hub, preview, environment):
    config = LISTED | {"pad_token": "<pad>"}
    hub = with_files(start_hub(), tmp_path / "model", tokenizer_config=config)
    python_download(hub, environment)
    hub.shutdown()
    hub.server_close()
    preview(hub, HF_HUB_OFFLINE="1")
    preview(hub)


def test_a_hub_in_trouble_neither_changes_the_tokenizer_nor_spoils_the_cache(
    start_hub, preview, environment
):
    hub = start_hub()
    python_download(hub, environment)
    hub.fault = 429
    assert "answers 429 after 6 tries" in preview(hub, status=1)
    hub.fault = 404
    preview(hub)
    assert list(environment["HF_HOME"].glob("hub/*/.no_exist")) == []


def test_a_busy_hub_and_a_broken_connection_are_tried_again(start_hub, preview):
    hub, at_once = start_hub(), {"Retry-After": 0}
    # Every answer of the hub has this header, which asks for a pause only if nothing remains.
    unspent = {"RateLimit": '"resolvers";r=7;t=9000'}
    first_file = ["reset", (429, at_once), (503, at_once | unspent), None, (502, at_once), None]
    hub.mishaps = [*first_file, None, "cut"]
    preview(hub)
    assert hub.mishaps == []
    preview(hub, HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": 9000},
        {"Retry-After": formatdate(time.time() + 86400, usegmt=True)},
        {"RateLimit": '"api";r=3;t=5, "resolvers";r=0;t=9000', "Retry-After": 0},
    ],
    ids=["seconds", "date", "rate limit"],
)
def test_a_pause_that_is_too_long_is_not_waited_out(start_hub, preview, headers):
    hub = start_hub()
    hub.fault, hub.fault_headers = 429, headers
    assert "answers 429 and asks for a pause of" in preview(hub, status=1)
    assert len(hub.requests) == 1


@pytest.mark.parametrize("trouble", [404, "no route"])
def test_a_file_that_exists_and_does_not_arrive_is_not_taken_for_absent(
    tmp_path, start_hub, preview, environment, trouble
):
    hub = with_files(start_hub(), tmp_path / "model", config={"pad_token_id": 7})
    python_download(hub, environment)
    storage = start_hub()
    hub.storage, storage.fault = storage.url, 404
    if trouble == "no route":
        storage.shutdown()
        storage.server_close()
    assert {404: "then answers 404", "no route": "cannot download"}[trouble] in preview(
        hub, status=1
    )
    assert list(environment["HF_HOME"].glob("hub/*/.no_exist/*/config.json")) == []


def test_files_that_cannot_be_reached_stop_the_job_if_they_could_matter(
    tmp_path, start_hub, environment, refusal_of, cut_off
):
    config = {"tokenizer_config": LISTED, "generation_config": {"pad_token_id": 7}}
    hub = with_files(start_hub(), tmp_path / "model", **config)
    python_download(hub, environment)
    variables = cut_off(hub)
    refusal = refusal_of(hub, variables)
    assert "special_tokens_map.json and config.json and generation_config.json" in refusal
    assert "a machine that reaches the hub" in refusal and "set pad_id" in refusal
    assert refusal_of(hub, variables, "--pad-id=7") is None

    # This file may add any token, so no setting stands in for it.
    [snapshot] = environment["HF_HOME"].glob("hub/*/snapshots/*")
    (snapshot / "tokenizer_config.json").unlink()
    refusal = refusal_of(hub, variables, "--pad-id=7", "--eos=1")
    assert "may have tokenizer_config.json" in refusal and f"tokenizer to {snapshot} " in refusal
    assert refusal_of(hub, variables, "--eos=1", name=snapshot) is None


def test_only_files_that_would_be_believed_need_be_reached(
    start_hub, environment, refusal_of, cut_off
):
    hub = start_hub()
    python_download(hub, environment)
    variables, [snapshot] = cut_off(hub), environment["HF_HOME"].glob("hub/*/snapshots/*")
    assert "may have special_tokens_map.json and added_tokens.json," in refusal_of(hub, variables)
    config = LISTED | {"pad_token": "<pad>"}
    (snapshot / "tokenizer_config.json").write_text(json.dumps(config))
    assert refusal_of(hub, variables) is None

    # Whether this option applies depends on the type of the model.
    (snapshot / "tokenizer_config.json").write_text(json.dumps(config | {"do_lower_case": True}))
    definition = json.loads((snapshot / "tokenizer.json").read_text())
    flags = dict.fromkeys(["clean_text", "handle_chinese_chars", "strip_accents"], True)
    definition["normalizer"] = {"type": "BertNormalizer", "lowercase": False, **flags}
    (snapshot / "tokenizer.json").write_text(json.dumps(definition))
    assert "may have config.json," in refusal_of(hub, variables)


def test_a_chat_template_that_cannot_be_reached_stops_the_job(
    tmp_path, start_hub, environment, refusal_of, cut_off
):
    template = "{% for m in messages %}7 {{ m.content }} {{ eos_token }} {% endfor %}"
    config = LISTED | {"pad_token": "<pad>", "bos_token": None}
    hub = with_files(
        start_hub(), tmp_path / "model", tokenizer_config=config | {"chat_template": template}
    )
    python_download(hub, environment)
    variables, talk = cut_off(hub), {"messages": chats.turns("5", "6")}
    data = chats.write(tmp_path / "chats.jsonl", [talk])
    [snapshot] = environment["HF_HOME"].glob("hub/*/snapshots/*")
    for file, content in ("special_tokens_map.json", "{}"), ("chat_template.jinja", template):
        assert f"may have {file}, which" in refusal_of(hub, variables, data=data)
        (snapshot / file).write_text(content)
    assert refusal_of(hub, variables, data=data) is None

    chats.write(data, [talk, talk | {"tools": [{"type": "function", "function": {"name": "f"}}]}])
    env = environment | {"HF_ENDPOINT": hub.url} | variables
    done = support.cli(
        "preview", data, "--tokenizer=lab/model", "--on-error=skip", env=env, status=1
    )
    assert "line 2: it has tools, and the model may have additional_chat_templates" in done.stderr


def test_what_cannot_be_reached_is_not_said_to_be_missing(
    tmp_path, start_hub, preview, environment, cut_off
):
    hub = with_files(start_hub(), tmp_path / "model", tokenizer_config={"added_tokens_decoder": {}})
    python_download(hub, environment)
    variables = cut_off(hub)
    assert "may have special_tokens_map.json" in preview(hub, status=2, **variables)
    data = chats.write(tmp_path / "chats.jsonl", [{"messages": chats.turns("5", "6")}])
    env = environment | {"HF_ENDPOINT": hub.url} | variables
    flags = ("--tokenizer=lab/model", "--eos=1", "--pad-id=0")
    done = support.cli("preview", data, *flags, env=env, status=2)
    assert "may have chat_template.jinja and chat_template.json" in done.stderr


@pytest.mark.parametrize("filled_by", ["batchring", "snapshot_download"])
def test_a_cache_that_knows_what_the_model_lacks_is_enough(
    tmp_path, start_hub, environment, refusal_of, cut_off, filled_by
):
    hub = with_files(start_hub(), tmp_path / "model", tokenizer_config={"eos_token": "<eos>"})
    if filled_by == "batchring":
        assert refusal_of(hub, {}) is None
    else:
        code = "import huggingface_hub; huggingface_hub.snapshot_download('lab/model')"
        support.run(sys.executable, "-c", code, env=environment | {"HF_ENDPOINT": hub.url})
    assert refusal_of(hub, cut_off(hub)) is None


def test_a_file_in_a_folder_is_cached_too(tmp_path, start_hub, numbers, environment):
    hub = start_hub()
    hub.folder = shutil.copytree(numbers, tmp_path / "model")
    (hub.folder / "additional_chat_templates").mkdir()
    for name, word in [("chat_template", 7), ("additional_chat_templates/tool_use", 8)]:
        template = "{% for m in messages %}" + str(word) + " {{ m.content }} <eos> {% endfor %}"
        (hub.folder / f"{name}.jinja").write_text(template)
    tools = [{"type": "web_search"}]
    data = chats.write(tmp_path / "a.jsonl", [{"messages": chats.turns("5", "6"), "tools": tools}])
    for offline in ("", "1"):
        env = environment | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": offline}
        shown = support.cli("preview", data, "--tokenizer=lab/model@refs/pr/1", "--json", env=env)
        assert json.loads(shown.stdout)["rows"][0]["input_ids"][:5] == [8, 5, support.EOS, 8, 6]


def test_offline_and_not_cached(start_hub, preview):
    hub = start_hub()
    assert "HF_HUB_OFFLINE is set" in preview(hub, status=2, HF_HUB_OFFLINE="true")
    assert hub.requests == []


def test_the_cache_can_be_moved_or_unwritable(tmp_path, start_hub, preview):
    preview(start_hub(), HF_HUB_CACHE=tmp_path / "moved")
    assert (tmp_path / "moved/models--lab--model/snapshots" / COMMIT / "tokenizer.json").exists()
    preview(start_hub(), HF_HUB_CACHE=tmp_path / "data.jsonl" / "under-a-file")


def test_all_files_come_from_one_commit_of_the_revision(start_hub, preview):
    hub = start_hub()
    preview(hub, "lab/model@v1")
    revisions = {(path.split("/")[-1], path.split("/")[-2]) for _, path, _ in hub.requests}
    assert {it for it in revisions if it[1] != COMMIT} == {("tokenizer.json", "v1")}


def test_the_token_goes_to_the_hub_alone(tmp_path, start_hub, preview):
    storage = start_hub()
    hub = start_hub(token="secret", storage=storage.url)
    assert "private or gated, set HF_TOKEN" in preview(hub, status=2)
    preview(hub, HF_TOKEN="secret", HF_HUB_CACHE=tmp_path / "other")
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "token").write_text("secret\n")
    preview(hub)
    assert {token for _, _, token in storage.requests} == {None}


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_a_private_certificate_authority(tmp_path, start_hub, preview, variable):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    hub = start_hub(authority=authority)
    assert "certificate" in preview(hub, status=2)
    preview(hub, **{variable: tmp_path / "ca.pem"})


def test_a_proxy_is_used_unless_the_hub_is_exempt(tmp_path, start_hub, preview):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    proxy = start_hub()
    hub = proxy.target = start_hub(authority=authority)
    variables = {"SSL_CERT_FILE": tmp_path / "ca.pem", "HTTPS_PROXY": proxy.url}
    preview(hub, **variables, NO_PROXY="127.0.0.1", HF_HUB_CACHE=tmp_path / "other")
    assert proxy.requests == []
    preview(hub, **variables)
    assert {it[:2] for it in proxy.requests} == {("CONNECT", f"127.0.0.1:{hub.server_port}")}


def test_a_wrong_name_and_a_hub_that_is_down(start_hub, preview):
    hub = start_hub()
    assert "check the spelling" in preview(hub, "lab/modle", status=2)
    assert "not a hub name" in preview(hub, "lab/../../model", status=2)
    hub.shutdown()
    hub.server_close()
    assert f"cannot download from {hub.url}" in preview(hub, status=1)


def test_a_hub_that_is_down_is_an_outage_and_a_refusal_is_not(tmp_path, start_hub, environment):
    data = support.write_jsonl(tmp_path / "data.jsonl", ["5 6"])
    code = """
    from batchring import compat
    for start in (
        lambda: batchring.Loader(**job),
        lambda: compat.StreamingDataset(job["data"], job["tokenizer"], 16),
    ):
        try:
            start()
        except batchring.Error as error:
            print(type(error).__name__)
    """
    for status, expected in [(503, "NetworkError"), (403, "SettingsError")]:
        hub = start_hub()
        hub.fault, hub.fault_headers = status, {"Retry-After": 9000}
        job = {"data": data, "tokenizer": "lab/model", "seq_len": 16, "micro_batch_size": 1}
        command = support.python_command(code, job | {"seed": status})
        raised = support.run(*command, env=environment | {"HF_ENDPOINT": hub.url}).stdout
        assert raised.split() == [expected] * 2


def test_a_trainer_that_has_downloaded_may_fork_and_download_again(
    tmp_path, start_hub, environment
):
    data = support.write_jsonl(tmp_path / "data.jsonl", ["5 6"])
    code = """
    import os
    from batchring import compat
    def first_ids(cache):
        os.environ["HF_HUB_CACHE"] = f"{job['data']}.{cache}"
        return compat.StreamingDataset(job["data"], "lab/model", 16)[0]["input_ids"].tolist()
    ids = first_ids("parent")
    assert ids[:2] == [5, 6]
    if os.fork() == 0:
        os._exit(first_ids("child") != ids)
    assert os.wait()[1] == 0
    """
    hub = start_hub()
    command = support.python_command(code, {"data": data})
    support.run(*command, env=environment | {"HF_ENDPOINT": hub.url})
    assert hub.requests.count(("HEAD", "/lab/model/resolve/main/tokenizer.json", None)) == 2
