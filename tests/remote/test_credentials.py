"""Credentials as people have them. They stay the reader's own, and are shown nowhere."""

import base64
import contextlib
import datetime
import hashlib
import hmac
import json
import os
import re
import shutil
from pathlib import Path

import corpora
import pytest
import servers
import support
from corpora import JOB, stream
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

import batchring


def in_seconds(seconds):
    then = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)
    return then.strftime("%Y-%m-%dT%H:%M:%SZ")


@pytest.mark.parametrize(
    "way", ["profile", "process", "container", "machine", "web identity", "sso"]
)
def test_aws_credentials_open_a_real_server(way, tmp_path, corpus, server, s3, setenv):
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    endpoint, aws = os.environ["AWS_ENDPOINT_URL"], tmp_path / "home/.aws"
    setenv(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="", AWS_ENDPOINT_URL="", AWS_PROFILE="lab")
    # Every service that gives credentials is the mock.
    setenv(AWS_ENDPOINT_URL_STS=server.url, AWS_SSO_ENDPOINT=server.url)
    keys = {"AccessKeyId": key, "SecretAccessKey": secret, "Expiration": in_seconds(3600)}
    profile, answer = "", keys | {"Code": "Success", "Token": ""}
    if way == "profile":
        text = f"[lab]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n"
        corpora.write(aws / "credentials", text.encode())
    elif way == "process":
        printed = corpora.write(aws / "printed", json.dumps(keys | {"Version": 1}).encode())
        profile = f"credential_process = cat {printed}"
    elif way == "container":
        setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{server.url}/role")
    elif way == "machine":
        setenv(AWS_EC2_METADATA_DISABLED="")
    elif way == "web identity":
        token = corpora.write(aws / "token", b"identity")
        setenv(AWS_WEB_IDENTITY_TOKEN_FILE=token, AWS_ROLE_ARN="arn:aws:iam::123456789012:role/r")
        fields = "".join(
            f"<{it}>{value}</{it}>" for it, value in (keys | {"SessionToken": ""}).items()
        )
        result = "AssumeRoleWithWebIdentityResult"
        answer = f"<R><{result}><Credentials>{fields}</Credentials></{result}></R>".encode()
    else:
        profile = f"sso_start_url = {server.url}\nsso_region = us-east-1\n"
        profile += "sso_account_id = 123456789012\nsso_role_name = r"
        login = json.dumps({"accessToken": "login", "expiresAt": in_seconds(3600)}).encode()
        corpora.write(
            aws / f"sso/cache/{hashlib.sha1(server.url.encode()).hexdigest()}.json", login
        )
        role = {"accessKeyId": key, "secretAccessKey": secret, "sessionToken": ""}
        answer = {"roleCredentials": role | {"expiration": 4_000_000_000_000}}
    corpora.write(aws / "config", f"[profile lab]\nendpoint_url = {endpoint}\n{profile}\n".encode())
    is_name = ("api/token", "security-credentials/")
    server.intercept = lambda it: (200, {}, b"r" if it.path.endswith(is_name) else answer)
    assert stream("s3://real/txt") == stream(corpus / "txt")


def lend_credentials(way, tmp_path, url, setenv):
    """Makes `url` the service that gives credentials. Returns the scheme, and what it answers."""
    role = "arn:aws:iam::123456789012:role/reader"
    keys = {"AccessKeyId": "ASIALENT000000000000", "SecretAccessKey": "s"}
    keys |= {"Expiration": in_seconds(3600), "SessionToken": "t", "Token": "t", "Code": "Success"}
    token = {"access_token": "LENT", "expires_in": 3600, "expires_on": "4000000000"}
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
    host = url.removeprefix("http://")
    if way == "s3 role":
        config = f"[default]\nregion = us-east-1\nrole_arn = {role}\nsource_profile = own\n"
        config += "[profile own]\naws_access_key_id = own\naws_secret_access_key = own\n"
        corpora.write(tmp_path / "home/.aws/config", config.encode())
    variables = {
        "s3 role": {"AWS_ENDPOINT_URL_STS": url},
        "s3 web identity": {
            "AWS_ENDPOINT_URL_STS": url,
            "AWS_WEB_IDENTITY_TOKEN_FILE": corpora.write(tmp_path / "token", b"identity"),
            "AWS_ROLE_ARN": role,
            "AWS_EC2_METADATA_DISABLED": "",
        },
        "s3 container": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{url}/role"},
        "s3 machine": {"AWS_EC2_METADATA_SERVICE_ENDPOINT": url, "AWS_EC2_METADATA_DISABLED": ""},
        "gs machine": {"GCE_METADATA_HOST": host, "GCE_METADATA_IP": host},
        "az machine": {"IDENTITY_ENDPOINT": f"{url}/identity"},
        "az client secret": {
            "AZURE_AUTHORITY_HOST": url,
            **dict.fromkeys(["AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_TENANT_ID"], "lab"),
        },
    }
    setenv(**variables[way])

    def answer(request):
        if request.path == "/":
            result = f"AssumeRole{'WithWebIdentity' * ('web' in way)}Result"
            text = f"<R><{result}><Credentials>{fields}</Credentials></{result}></R>"
            return 200, {}, text.encode()
        is_name = request.path.endswith(("api/token", "security-credentials/"))
        return 200, {}, b"r" if is_name else keys | token

    return way[:2], answer


MACHINES = ["s3 machine", "gs machine", "az machine"]


@pytest.mark.parametrize(
    "way", ["s3 role", "s3 web identity", "s3 container", "az client secret", *MACHINES]
)
def test_a_service_that_fails_at_first_is_asked_again(way, tmp_path, server, setenv):
    scheme, answer = lend_credentials(way, tmp_path, server.storage.url, setenv)
    mishaps = iter([(503, {}), "reset"])
    server.storage.intercept = lambda request: next(mishaps, None) or answer(request)
    assert stream(f"{scheme}://bucket/txt")
    # None went unsigned, and none asked the machine for another identity.
    assert all("LENT" in it.headers.get("Authorization", "") for it in server.requests)


@pytest.mark.parametrize("way", MACHINES)
def test_credentials_are_sought_again_when_an_unsigned_request_is_refused(
    way, tmp_path, server, setenv
):
    scheme, answer = lend_credentials(way, tmp_path, server.storage.url, setenv)
    # Azure hides a private container.
    refusal = (404 if scheme == "az" else 403, {})
    server.intercept = lambda request: None if request.headers["Authorization"] else refusal
    server.storage.intercept = lambda request: answer(request) if server.requests else (404, {})
    assert stream(f"{scheme}://bucket/txt")
    first, *_, last = (it.headers["Authorization"] for it in server.requests)
    assert first is None and "LENT" in last


def test_a_machines_service_that_stays_down_holds_up_only_a_private_bucket(
    tmp_path, server, setenv
):
    lend_credentials("gs machine", tmp_path, server.storage.url, setenv)
    server.storage.intercept = lambda request: (503, {})
    assert stream("gs://bucket/txt")
    setenv(BATCHRING_NETWORK_PATIENCE_S=0.1)
    server.intercept = lambda request: (403, {})
    with pytest.raises(batchring.NetworkError, match=r"gives credentials fails, as .* 503"):
        stream("gs://bucket/zst")


def test_a_google_identity_that_is_not_supported(tmp_path, server, setenv):
    file = corpora.write(tmp_path / "federated.json", b'{"type": "external_account"}')
    setenv(GOOGLE_APPLICATION_CREDENTIALS=file)
    assert stream("gs://bucket/txt")
    server.intercept = lambda it: None if it.headers["Authorization"] == "Bearer t" else (401, {})
    with pytest.raises(batchring.DataError, match=r"external_account.*GOOGLE_BEARER_TOKEN"):
        stream("gs://bucket/zst")
    setenv(GOOGLE_BEARER_TOKEN="t", SERVICE_ACCOUNT="somebody@lab.invalid")
    assert stream("gs://bucket/txt")


@pytest.mark.parametrize("way", ["profile", "variable", "variable and bucket in the endpoint"])
def test_a_store_that_needs_the_bucket_in_its_host_name(way, tmp_path, corpus, server, setenv):
    store = servers.Server(tmp_path, has_bucket_in_host=True)
    front = "bucket." * way.endswith("endpoint")
    setenv(AWS_ENDPOINT_URL=f"http://{front}localhost:{store.server_port}")
    setenv(AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret")
    with contextlib.closing(store):
        if way == "profile":
            with pytest.raises(batchring.DataError, match="AWS_VIRTUAL_HOSTED_STYLE_REQUEST=true"):
                stream("s3://bucket/zst")
            config = b"[default]\r\ns3 =\r\n  max_queue_size = 9\r\n  addressing_style = virtual"
            corpora.write(tmp_path / "home/.aws/config", config)
        else:
            setenv(AWS_VIRTUAL_HOSTED_STYLE_REQUEST="true")
        assert stream("s3://bucket/txt") == stream(corpus / "txt")
        with pytest.raises(batchring.DataError, match="no such bucket"):
            stream("s3://other/txt")


def test_a_requester_who_pays_says_so(server, setenv):
    setenv(AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret", AWS_REQUEST_PAYER="requester")
    # An IP address has no room for the bucket's name, which thus stays in the path.
    setenv(AWS_VIRTUAL_HOSTED_STYLE_REQUEST="true")
    assert stream("s3://bucket/txt")
    assert {it.headers["x-amz-request-payer"] for it in server.requests} == {"requester"}


@pytest.mark.parametrize("kind", ["password", "query for all", "query for one"])
def test_companion_files_get_the_secret_of_their_file(kind, tmp_path, corpus, server):
    shutil.copytree(corpus / "prepared", tmp_path / "my tokens+")
    [file] = (tmp_path / "my tokens+").glob("*.bin")
    url = f"{server.url}/files/my%20tokens%2B/{file.name}"

    def is_allowed(request):
        if kind == "password":
            return (
                request.headers["Authorization"] == f"Basic {base64.b64encode(b'me:pw').decode()}"
            )
        return bool(request.query) == (kind == "query for all" or request.path.endswith(".bin"))

    server.intercept = lambda request: None if is_allowed(request) else (403, {})
    url = url.replace("//", "//me:pw@") if kind == "password" else f"{url}?sig=1"
    assert stream(url, tokenizer=None) == stream(file, tokenizer=None)


def test_a_role_from_an_aws_profile(tmp_path, corpus, server, setenv):
    role = "arn:aws:iam::123456789012:role/reader"
    config = f"[profile lab]\nregion = eu-west-1\nrole_arn = {role}\nsource_profile = own\n"
    config += "[profile own]\naws_access_key_id = own-key\naws_secret_access_key = own-secret\n"
    corpora.write(tmp_path / "home/.aws/config", config.encode())
    setenv(AWS_PROFILE="lab", AWS_ENDPOINT_URL_STS=server.storage.url)
    key = "ASIAROLEKEY000000000"
    keys = {"AccessKeyId": key, "SecretAccessKey": "s", "SessionToken": "role-token"}
    keys["Expiration"] = in_seconds(3600)
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
    answer = f"<R><AssumeRoleResult><Credentials>{fields}</Credentials></AssumeRoleResult></R>"
    server.storage.intercept = lambda request: (200, {}, answer.encode())
    assert stream("s3://bucket/txt") == stream(corpus / "txt")
    [asked], reads = server.storage.requests, server.requests
    assert (asked.query["Action"], asked.query["RoleArn"]) == ("AssumeRole", role)
    assert "Credential=own-key/" in asked.headers["Authorization"]
    assert {it.headers["X-Amz-Security-Token"] for it in reads} == {"role-token"}
    assert all(f"Credential={key}/" in it.headers["Authorization"] for it in reads)

    # A role that is refused must not fall back on the keys that asked for it.
    server.intercept = server.storage.intercept = lambda request: (403, {})
    with pytest.raises(batchring.DataError, match=r"had no credentials .*STS"):
        stream("s3://bucket/zst")


def test_a_google_service_accounts_key_signs_requests(tmp_path, corpus, server, setenv):
    key, account = rsa.generate_private_key(65537, 2048), "reader@lab.invalid"
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    pem = key.private_bytes(*form, serialization.NoEncryption()).decode()
    fields = {"type": "service_account", "client_email": account, "private_key_id": "1"}
    file = corpora.write(tmp_path / "key.json", json.dumps(fields | {"private_key": pem}).encode())
    setenv(GOOGLE_APPLICATION_CREDENTIALS=file)
    assert stream("gs://bucket/txt") == stream(corpus / "txt")
    [sent] = {request.headers["Authorization"] for request in server.requests}
    head, claims, signature = sent.removeprefix("Bearer ").split(".")
    signature, signed = base64.urlsafe_b64decode(f"{signature}=="), f"{head}.{claims}".encode()
    key.public_key().verify(signature, signed, padding.PKCS1v15(), hashes.SHA256())
    assert json.loads(base64.urlsafe_b64decode(f"{claims}=="))["iss"] == account


def azure_signature(key, request):
    """Shared Key authorization, for a request whose only standard header is Date or Range."""
    headers = {name.lower(): value for name, value in request.headers.items()}
    lines = [
        request.method,
        *[""] * 5,
        headers.get("date", ""),
        *[""] * 4,
        headers.get("range", ""),
    ]
    lines += [f"{name}:{headers[name]}" for name in sorted(headers) if name.startswith("x-ms-")]
    lines += [f"/account{request.path}", *map(":".join, sorted(request.query.items()))]
    return base64.b64encode(hmac.digest(key, "\n".join(lines).encode(), "sha256")).decode()


def test_an_azure_account_key_signs_requests(corpus, server, setenv):
    def intercept(request):
        expected = f"SharedKey account:{azure_signature(b'right', request)}"
        return None if request.headers["Authorization"] == expected else (403, {})

    server.intercept = intercept
    setenv(AZURE_STORAGE_ACCOUNT_KEY=base64.b64encode(b"right").decode())
    assert stream("az://bucket/txt/e") == stream(corpus / "txt/e")
    setenv(AZURE_STORAGE_ACCOUNT_KEY=base64.b64encode(b"wrong").decode())
    with pytest.raises(batchring.DataError, match="check that your credentials"):
        stream("az://bucket/txt/e")


def test_credentials_are_renewed_before_they_expire(server, setenv):
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{server.url}/role")

    def intercept(request):
        keys = {"AccessKeyId": f"key{server.count('/role')}", "SecretAccessKey": "s", "Token": "t"}
        if request.path == "/role":
            return 200, {}, keys | {"Expiration": in_seconds(200)}
        # The pause makes the first credentials old enough to be renewed.
        return (503, {"Retry-After": 1}) if server.count("/bucket") == 1 else None

    server.intercept = intercept
    stream("s3://bucket/txt")
    signed = [it.headers["Authorization"] for it in server.requests if it.path != "/role"]
    first, last = (int(re.search(r"Credential=key(\d+)/", signed[it])[1]) for it in (0, -1))
    assert first < last


@pytest.mark.parametrize(
    ("status", "error"), [(403, batchring.DataError), (503, batchring.NetworkError)]
)
def test_expired_credentials_are_an_outage_only_if_their_service_is_down(
    status, error, server, setenv
):
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{server.url}/role", BATCHRING_NETWORK_PATIENCE_S=2)
    keys = {"AccessKeyId": "k", "SecretAccessKey": "s", "Token": "t", "Expiration": in_seconds(-9)}
    answers = iter([(200, {}, keys)])
    server.intercept = lambda request: next(answers, (status, {}))
    with pytest.raises(error, match="have expired") as caught:
        stream("s3://bucket/txt")
    assert caught.type is error


def test_a_bucket_in_another_region(corpus, server, setenv):
    setenv(AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret")
    moved = (301, {"x-amz-bucket-region": "eu-west-3"})
    server.intercept = lambda it: None if "/eu-west-3/" in it.headers["Authorization"] else moved
    assert stream("s3://bucket/txt") == stream(corpus / "txt")


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_without_credentials_requests_go_unsigned(scheme, corpus, server):
    assert stream(f"{scheme}://bucket/txt") == stream(corpus / "txt")
    assert not any(request.headers["Authorization"] for request in server.requests)
    server.intercept = lambda request: (403, {})
    with pytest.raises(batchring.DataError, match=r"403: the request had no credentials .*; set "):
        stream(f"{scheme}://bucket/zst")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_machines_own_identity_on_google_and_azure(scheme, server):
    token = {"access_token": "machine", "expires_in": 3600, "expires_on": "4000000000"}
    server.intercept = lambda it: None if it.path.startswith("/bucket") else (200, {}, token)
    stream(f"{scheme}://bucket/txt")
    sent = {it.headers["Authorization"] for it in server.requests if it.path.startswith("/bucket")}
    assert sent == {"Bearer machine"}


def test_a_daemon_lends_its_access_to_nobody(s3, setenv):
    job = JOB | {"data": "s3://real/zst"}
    with support.open_loader(job) as allowed, support.open_loader(job) as same:
        assert allowed.stats()["daemon_pid"] == same.stats()["daemon_pid"]
        setenv(AWS_SECRET_ACCESS_KEY="wrong-secret")
        with pytest.raises(
            batchring.DataError, match=r"403.*check that your credentials"
        ) as caught:
            support.open_loader(job)
        assert "wrong-secret" not in str(caught.value)
        # The first reader keeps its own, even for a new daemon.
        support.kill(support.daemon_of(allowed))
        with pytest.warns(RuntimeWarning, match="died"):
            assert len(list(allowed)) > 10


@pytest.mark.parametrize("kind", ["query", "password", "sas", "token"])
def test_no_secret_is_shown(kind, tmp_path, corpus, server, setenv):
    secret, file = "very-secret", "bucket/jsonl/a/0.jsonl"
    server.signature = server.storage.signature = server.token = secret
    setenv(
        AZURE_STORAGE_SAS_KEY=f"sv=1&sig={secret}", HF_TOKEN=secret, BATCHRING_NETWORK_PATIENCE_S=1
    )
    data = {
        "query": f"{server.url}/signed/{file}?signature={secret}",
        "password": f"{server.url.replace('//', f'//user:{secret}@')}/files/{file}",
        "sas": f"az://{file}",
        "token": "hf://datasets/lab/corpus/jsonl/a/0.jsonl",
    }[kind]
    with support.open_loader(JOB, data=data, repeat=True) as loader:
        assert support.digest(next(iter(loader))) == stream(corpus / "jsonl/a/0.jsonl")[1]
        shown = [
            support.cli("status", *flags).stdout for flags in ([], ["--json"], ["--prometheus"])
        ]
        shown += [support.cli("inspect", data, "--tokenizer=builtin", "--json").stdout]
        shown += [support.daemon_of(loader).cmdline(), repr(loader), loader.stats()]
        echo = f"<Error><Code>Busy</Code><Message>{secret}</Message></Error>".encode()
        server.intercept = server.storage.intercept = lambda request: (503, {}, echo)
        with pytest.raises(batchring.NetworkError, match="503") as caught:
            sum(1 for _ in loader)
        shown += [caught.value, loader.state_dict(), Path(loader.stats()["log"]).read_text()]
    assert secret not in str(shown)
    assert kind != "password" or server.requests[0].headers["Authorization"].startswith("Basic ")


def test_urls_that_differ_only_in_their_query_are_refused(server):
    with pytest.raises(batchring.SettingsError, match="twice, with different queries"):
        stream([f"{server.url}/files/download?id={number}" for number in (1, 2)])
