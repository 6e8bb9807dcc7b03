"""`--ray`, on clusters that live on this machine's loopback."""

import json
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

import foveal
from foveal import notices
from foveal.api import cluster as clusters
from foveal.api import index as indexing
from foveal.api.settings import LoadSettings
from tests.support.checkpoints import noise
from tests.support.helpers import ROOT, cli_process
from tests.support.indexes import stored, write_documents
from tests.support.json_lines import read, write
from tests.support.serving import Served, image, text_of


@pytest.fixture(scope="module")
def two_nodes():
    # Serve would keep to the replica on its own node until that is full.
    with clusters.on_loopback(), patch.dict(os.environ, RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING="0"):
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "object_store_memory": 200 << 20}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            assert cluster.address.startswith("127.0.0.1:")
            assert "dashboard" not in cluster.head_node.all_processes
            yield cluster.address
        finally:
            cluster.shutdown()


def test_two_nodes_give_the_same_index_though_a_worker_is_killed(two_nodes, retriever, tmp_path, monkeypatch):
    documents, compiled = (
        write_documents(tmp_path / "documents"),
        foveal.export(retriever(), tmp_path / "col"),
    )
    for seed in range(10, 40):
        noise(60, 60, seed).save(documents / f"{seed}.png")
    (documents / "cut.jpg").write_bytes((documents / "photo.jpg").read_bytes()[:1500])
    alone = foveal.Index(tmp_path / "alone", compiled).update([documents])

    def embed(model, wanted, record):
        """Notes who ran each page. The first worker that gets to 21.png dies after it."""
        import time

        import ray

        from foveal.api.pages import embed_wanted

        node = ray.get_runtime_context().get_node_id()
        first_seen = vars(model).setdefault("first_seen", time.time_ns())  # tells one load from another
        (tmp_path / f"node {node}").touch()
        deadline = time.monotonic() + 60  # or the first to start could do it all
        while len(list(tmp_path.glob("node *"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        for page, result in zip(wanted, embed_wanted(model, wanted, record), strict=True):
            with (tmp_path / "log").open("a") as log:
                log.write(json.dumps([node, os.getpid(), first_seen]) + "\n")
            yield result
            if page.path.endswith("21.png") and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(indexing, "embed_wanted", embed)
    assert foveal.Index(tmp_path / "spread", compiled).update([documents], ray=two_nodes) == alone
    assert stored(tmp_path / "spread") == stored(tmp_path / "alone")
    nodes, processes, loads = zip(*read(tmp_path / "log"), strict=True)
    assert (tmp_path / "killed").exists() and len(nodes) > alone.added + len(alone.errors)
    assert len(set(nodes)) == 2
    assert len(set(loads)) == len(set(processes))


def test_two_nodes_convert_as_one_process_does(two_nodes, doctags_model, tmp_path):
    documents = write_documents(tmp_path / "documents")
    options = {"model": doctags_model, "to": "text", "context": 128}
    alone = foveal.convert(documents, tmp_path / "alone", **options)
    spread = foveal.convert(documents, tmp_path / "spread", ray=two_nodes, **options)
    assert (spread.read, spread.doubts) == (7, alone.doubts)
    for source, output in alone.outputs.items():
        assert Path(spread.outputs[source]).read_bytes() == Path(output).read_bytes() != b""
    assert foveal.convert(documents, tmp_path / "spread", **options).read == 0


def test_a_workers_reply_carries_its_warnings_and_its_error(caplog):
    def work():
        notices.warn("A font is missing.")
        raise foveal.MediaError("It took too long.")

    reply = pickle.loads(pickle.dumps(clusters._reply_of(work)))
    caplog.clear()
    with pytest.raises(foveal.MediaError, match="too long"):
        reply.result()
    assert caplog.messages == ["A font is missing."]


@pytest.mark.proof
def test_errors_and_warnings_of_workers_reach_the_driver(two_nodes, retriever, tmp_path, monkeypatch, caplog):
    def embed(model, wanted, record):
        """The second page of each file cannot be rendered, and the third comes with a warning."""
        from foveal.api.pages import embed_wanted
        from foveal.media.documents import Document

        def page(document, at, usual=Document.page):
            def decode():
                if at == 1:
                    raise foveal.MediaError("It took too long.")
                if at == 2:
                    notices.warn("A font is missing.")
                return picture.decode()

            return replace(picture := usual(document, at), decode=decode)

        with patch.object(Document, "page", page):
            yield from embed_wanted(model, wanted, record)

    def found(loading, usual=indexing.Retriever.found):
        notices.warn("The model is odd.")
        return usual(loading)

    monkeypatch.setattr(indexing, "embed_wanted", embed)
    monkeypatch.setattr(indexing.Retriever, "found", found)
    documents = write_documents(tmp_path / "documents")
    compiled = foveal.export(retriever(), tmp_path / "col")
    report = foveal.Index(tmp_path / "index", compiled).update([documents], ray=two_nodes)
    assert (report.files, report.pages) == (4, 5)
    assert sorted(report.errors) == [
        f"Page 2 of {documents / name}: It took too long." for name in ("deep/fax.tif", "report.PDF")
    ]
    assert caplog.messages.count("A font is missing.") == caplog.messages.count("The model is odd.") == 1


@pytest.mark.parametrize("where", ["two nodes", pytest.param("local", marks=pytest.mark.proof)])
def test_a_batch_gives_the_same_answers(where, folder, model, request, tmp_path):
    address = "local" if where == "local" else request.getfixturevalue("two_nodes")
    lines = [{"id": at, "prompt": f"Picture {at}?", "media": [f"{at}.png"]} for at in range(12)]
    for at in range(11):
        noise(40 + at, 50, at).save(tmp_path / f"{at}.png")
    write(tmp_path / "in.jsonl", lines)
    flags = ("-m", os.path.relpath(folder, tmp_path), "--max-tokens", 6, "--temperature", 0)
    result = cli_process("run", "--batch", "in.jsonl", *flags, "--ray", address, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    *answers, failed = sorted(map(json.loads, result.stdout.splitlines()), key=lambda each: each["id"])
    assert "11.png does not exist" in failed["error"]
    assert [each["token_ids"] for each in answers] == [
        model.generate(f"Picture {at}?", [tmp_path / f"{at}.png"], max_tokens=6, temperature=0).token_ids
        for at in range(11)
    ]


@pytest.mark.proof
def test_a_task_that_kills_every_worker_ends_the_run(two_nodes, folder):
    with (
        clusters.connected(two_nodes, LoadSettings(model=folder)) as cluster,
        pytest.raises(foveal.FovealError, match="5 workers died"),
    ):
        list(cluster.map(lambda *_: os.kill(os.getpid(), signal.SIGKILL), [1], 1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own
def test_the_recipe_for_replicas(two_nodes, folder, model):
    import ray
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with clusters.on_loopback(), ray.init(two_nodes, log_to_driver=False):
        serve.start("HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        try:
            serve.run(runpy.run_path(ROOT / "examples" / "ray_serve.py")["build"]({"model": str(folder)}))
            served, pictures = Served(f"http://127.0.0.1:{port}"), [noise(50, 50, seed) for seed in range(12)]
            with ThreadPoolExecutor(6) as pool:
                answers = pool.map(
                    lambda at: text_of(served.chat(image(pictures[at]), "Hi", stream=at % 2 == 0)), range(12)
                )
            assert list(answers) == [model.generate("Hi", [each], max_tokens=8).text for each in pictures]
            shares = {served.metric("foveal_requests_total", route="/v1/chat/completions") for _ in range(20)}
            assert max(shares) < 12 and sum(shares) in (6, 12)  # each replica counts its own
        finally:
            serve.shutdown()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own
def test_replicas_reserve_the_gpus_that_they_use(folder, vlm, tmp_path, monkeypatch):
    example, reserved = runpy.run_path(ROOT / "examples" / "ray_serve.py"), []
    serve = example["serve"]

    def deployment(usual=serve.deployment, **options):
        reserved.append(options["ray_actor_options"]["num_gpus"])
        return usual(**options)

    monkeypatch.setattr(serve, "deployment", deployment)
    on_cuda = foveal.export(vlm, tmp_path / "cuda", target="cuda", stages=2)
    for arguments, gpus in [
        ({}, 0),
        ({"model": str(folder)}, 0),
        ({"device": "cuda"}, 1),
        ({"device": "cuda:0"}, 1),
        ({"device": "cuda:1"}, 2),
        ({"device": "cpu,cuda"}, 1),
        ({"device": "cuda", "stages": "3"}, 3),
        ({"device": "cpu", "tower_device": "cuda"}, 1),
        ({"device": "cuda", "tower_device": "cuda:1"}, 2),
        ({"model": str(on_cuda)}, 2),
        ({"model": str(on_cuda), "device": "cuda:0"}, 1),
    ]:
        example["build"](arguments)
        assert reserved.pop() == gpus, arguments


@pytest.mark.parametrize("name", clusters._LOOPBACK_PATCHES)
def test_no_local_cluster_starts_if_ray_lacks_what_is_patched(name, folder, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray would have started."))
    monkeypatch.delattr(name)
    with (
        pytest.raises(foveal.FovealError, match=f"has no {name}.*no cluster was started"),
        clusters.connected("local", LoadSettings(model=folder)),
    ):
        pass


def test_loopback_holds_in_a_program_that_has_imported_ray(monkeypatch):
    from ray._private import services

    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True)  # its default on Linux
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "a public address")
    with clusters.on_loopback():
        assert services.get_node_ip_address() == "127.0.0.1"


@pytest.mark.proof
def test_a_local_cluster_fills_an_index(retriever, tmp_path):
    documents = write_documents(tmp_path / "documents")
    result = cli_process(
        "index", tmp_path / "index", documents, "-m", retriever(), "--ray", "local", "--json"
    )
    assert json.loads(result.stdout)["added"] == 7
    assert "Warning" not in result.stderr


def test_a_dead_address_is_reported_at_once(folder):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with (
            pytest.raises(foveal.FovealError, match="Cannot reach Ray"),
            clusters.connected(address, LoadSettings(model=folder)),
        ):
            pass


def test_ray_is_needed_only_for_the_flag(folder, tmp_path):
    write(tmp_path / "in.jsonl", [{"id": 1, "prompt": "Hi", "max_tokens": 1}])
    hidden = "import sys; sys.modules['ray'] = None; import foveal.__main__"
    command = [sys.executable, "-c", hidden, "run", "--batch", tmp_path / "in.jsonl", "-m", folder]
    assert subprocess.run(command, capture_output=True).returncode == 0
    result = subprocess.run([*command, "--ray", "local"], capture_output=True, text=True)
    assert result.returncode == 2 and "foveal[ray]" in result.stderr
