"""The hub client, against a stand-in for the hub that the test serves on loopback."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

import foveal
import foveal.checkpoint.hub
from tests.support.adapters import train
from tests.support.checkpoints import text_checkpoint
from tests.support.helpers import assert_refused, cli, cli_process
from tests.support.quantised_checkpoints import FORMATS, quantise
from tests.support.remote_checkpoints import QWEN_VL, write_adapter

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        words = urlsplit(self.path).path.strip("/").removeprefix("api/models/").split("/")
        if words[0] == "xet-token":
            access = {
                "Cas-Url": f"{self.server.url}/storage",
                "Access-Token": "t",
                "Token-Expiration": 1 << 32,
            }
            return self.reply(200, xet=access)
        if words[0] == "storage":
            self.server.served.add("storage")
            return self.reply(*self.server.storage_reply)
        if len(words) < 4:
            return self.reply(404)
        _, name, verb, revision, *file = words
        commit, files = COMMITS.get(revision, revision), self.server.files
        if name == "absent":
            return self.reply(404, error="RepoNotFound")
        if name == "gated" and self.headers["Authorization"] != "Bearer secret":
            return self.reply(403, error="GatedRepo")
        if commit not in COMMITS.values():
            return self.reply(404, error="RevisionNotFound")
        if verb == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": oid(data)}
                for path, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if file[0] not in files:
            return self.reply(404, error="EntryNotFound", commit=commit)
        if file[0] in self.server.in_xet:
            place = {"Hash": "c" * 64, "Refresh-Route": f"{self.server.url}/xet-token"}
            return self.reply(200, files[file[0]], commit=commit, xet=place)
        self.server.served.add(file[0])
        return self.reply(200, files[file[0]], commit=commit)

    do_HEAD = do_GET

    def reply(self, status, body=b"", error="", commit="", xet=None):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": oid(body),
            "X-Error-Code": error,
            "X-Repo-Commit": commit,
            **{f"X-Xet-{name}": value for name, value in (xet or {}).items()},
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    checkpoint = text_checkpoint(tmp_path / "checkpoint", shard="100KB")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
        server.files |= {"modeling.py": b"raise SystemExit", "consolidated.safetensors": b"unused"}
        server.served, server.in_xet = set(), set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        env = {
            "HF_ENDPOINT": server.url,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "0",
            "HF_XET_CACHE": str(tmp_path / "hf" / "xet"),
            "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms",
            "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": f"{server.url}/storage",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
            "HF_TOKEN": "",
            "FOVEAL_HOME": str(tmp_path / "home"),
        }
        # huggingface_hub reads its variables on import, which in this process has already happened.
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_CACHE": env["HF_HUB_CACHE"],
            "HF_TOKEN_PATH": str(tmp_path / "hf" / "token"),
        }.items():
            monkeypatch.setattr(constants, name, value)
        server.cli, server.cli_process = partial(cli, env=env), partial(cli_process, env=env)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_download_takes_only_what_it_needs_and_then_works_offline(hub):
    ask = ("run", "Hello", "-m", "owner/open", "--max-tokens", 4)
    assert_refused(hub.cli(*ask, "--offline"), "offline mode")
    online = hub.cli(*ask)
    assert online.returncode == 0, online.stderr
    assert hub.served == set(hub.files) - {"modeling.py", "consolidated.safetensors"}
    hub.served.clear()
    assert hub.cli(*ask, "--offline").stdout == online.stdout
    assert hub.cli(*ask, "--offline", "--precision", "f32").returncode == 0
    assert not hub.served


def test_other_formats_are_refused_before_their_weights_are_fetched(hub):
    weights = {name for name in hub.files if name.endswith(".safetensors")} | {"model-Q4_K_M.gguf"}
    plain, gguf = hub.files["config.json"], {"model-Q4_K_M.gguf": b"GGUF"}
    in_bnb = json.dumps(json.loads(plain) | {"quantization_config": {"quant_method": "bitsandbytes"}})
    for name, files, words in (
        ("bnb", hub.files | {"config.json": in_bnb.encode()}, "bitsandbytes"),
        ("bare", gguf, "GGUF format"),
        ("with-config", gguf | {"config.json": plain}, "GGUF format"),
    ):
        hub.files = files
        for command in (["run", "Hello", "-m"], ["inspect"]):
            assert_refused(hub.cli(*command, f"owner/{name}"), words, "AWQ, GPTQ")
    assert not hub.served & weights


def test_inspect_estimates_a_quantised_checkpoint_until_it_is_downloaded(hub, llama, tmp_path):
    quantised, _ = quantise(llama, tmp_path, FORMATS["awq"])
    hub.files = {path.name: path.read_bytes() for path in quantised.iterdir()}
    before = json.loads(hub.cli("inspect", "owner/open", "--json").stdout)
    assert before["quantisation"]["estimated"] and not any(
        each.endswith(".safetensors") for each in hub.served
    )
    assert "keep their own codes" in hub.cli("run", "Hello", "-m", "owner/open", "--max-tokens", 2).stderr
    after = json.loads(hub.cli("inspect", "owner/open", "--json", "--offline").stdout)
    assert not after["quantisation"]["estimated"] and after["bytes"] == before["bytes"]


def test_pickled_shards_and_a_tiktoken_file_are_fetched_and_then_work_offline(hub, qwen):
    hub.files = {path.name: path.read_bytes() for path in qwen(QWEN_VL).iterdir()}
    hub.files |= {"modeling_qwen.py": b"raise SystemExit", "training_args.bin": b"unused"}
    ask = ("run", "Hello", "-m", "owner/open", "--max-tokens", 4, "--temperature", 0)
    assert hub.cli(*ask).returncode == 0
    assert hub.served == set(hub.files) - {"modeling_qwen.py", "training_args.bin"}
    assert hub.cli(*ask, "--offline", "--precision", "f32").returncode == 0


def test_an_adapter_takes_its_bases_tiktoken_file_offline_too(hub, qwen, tmp_path):
    write_adapter(adapter := tmp_path / "adapter", qwen(QWEN_VL), "transformer.h.0.attn.c_attn", 768, 256)
    hub.files = {path.name: path.read_bytes() for path in adapter.iterdir()}
    export = ("export", "owner/adapter", "-o", tmp_path / "out")
    assert [hub.cli(*export, *more).returncode for more in ((), ("--offline",))] == [0, 0]


def test_inspect_follows_the_revision_and_downloads_no_weights(hub):
    facts = json.loads(hub.cli("inspect", "owner/open", "--revision", "v2", "--json").stdout)
    assert (facts["revision"], facts["family"]) == (COMMITS["v2"], "llama")
    assert not any(name.endswith(".safetensors") for name in hub.served)
    assert_refused(hub.cli("run", "Hi", "-m", "owner/open", "--revision", "v2", "--offline"), "not fully")
    assert_refused(hub.cli("inspect", "owner/open", "--revision", "v3"), "no revision 'v3'")


def test_a_gated_model_needs_its_token(hub, tmp_path):
    export = ("export", "owner/gated", "-o", tmp_path / "out")
    assert_refused(hub.cli(*export), "gated", "HF_TOKEN")
    assert hub.cli(*export, "--token", "secret").returncode == 0
    assert "secret" not in (tmp_path / "out" / "foveal.json").read_text()


def test_a_failed_download_through_xet_is_one_error_and_can_be_tried_again(hub):
    ask = ("run", "Hello", "-m", "owner/open", "--max-tokens", 1)
    shard = min(name for name in hub.files if name.startswith("model-"))
    for name, reply in (("tokenizer.json", (403,)), (shard, (500,))):
        hub.in_xet, hub.storage_reply = {name}, reply
        hub.served.clear()
        result = hub.cli_process(*ask)  # hf_xet's native code reads its variables once, and can print
        assert_refused(result, "download of owner/open failed", "HF_HUB_DISABLE_XET=1")
        assert "storage" in hub.served and len(result.stderr.splitlines()) <= 2
    hub.in_xet = set()
    assert hub.cli(*ask).returncode == 0


@pytest.mark.parametrize("kind", [RuntimeError, ValueError, ConnectionError, PermissionError])
def test_a_download_error_is_one_line_without_a_signature(kind, monkeypatch):
    def fail(*arguments, **options):
        raise kind("cannot get\nhttp://127.0.0.1/chunk?Signature=secret")

    monkeypatch.setattr(foveal.checkpoint.hub, "hf_hub_download", fail)
    with pytest.raises(foveal.ModelError, match=r"failed: cannot get http://127.0.0.1/chunk\. Check"):
        foveal.load("owner/open")


def test_an_absent_model(hub):
    assert_refused(hub.cli("run", "Hello", "-m", "owner/absent"), "owner/absent was not found")
    assert_refused(hub.cli("run", "Hello", "-m", "./no/such/directory"), "neither a directory nor a hub id")


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    assert_refused(hub.cli("run", "Hello", "-m", "owner/open"), "mamba", "llama")
    assert not any(name.endswith(".safetensors") for name in hub.served)


def test_an_adapter_on_the_hub_finds_its_base(hub, tmp_path):
    train(base := tmp_path / "checkpoint", adapter := tmp_path / "adapter", target_modules=["q_proj"])
    hub.files = {path.name: path.read_bytes() for path in adapter.iterdir()}
    merged, local, plain = (
        hub.cli("run", "Hello", "-m", model, "--max-tokens", 8).stdout
        for model in ("owner/adapter", adapter, base)
    )
    assert merged == local != plain
