"""`--ray`, on clusters that live on this machine's loopback."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

import foveal
from foveal.api import cluster as clusters
from foveal.api import index as indexing
from tests.checkpoints import noise
from tests.helpers import ROOT, cli
from tests.serving import Served, image, text_of
from tests.test_batch import read, write
from tests.test_index import stored, write_documents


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
        (tmp_path / f"node {node}").touch()
        deadline = time.monotonic() + 60  # or the first to start could do it all
        while len(list(tmp_path.glob("node *"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        for page, result in zip(wanted, embed_wanted(model, wanted, record), strict=True):
            with (tmp_path / "log").open("a") as log:
                log.write(json.dumps([node, os.getpid(), model._load_s]) + "\n")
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


@pytest.mark.parametrize("where", ["two nodes", pytest.param("local", marks=pytest.mark.proof)])
def test_a_batch_gives_the_same_answers(where, folder, model, request, tmp_path):
    address = "local" if where == "local" else request.getfixturevalue("two_nodes")
    lines = [{"id": at, "prompt": f"Picture {at}?", "media": [f"{at}.png"]} for at in range(12)]
    for at in range(11):
        noise(40 + at, 50, at).save(tmp_path / f"{at}.png")
    write(tmp_path / "in.jsonl", lines)
    flags = ("-m", os.path.relpath(folder, tmp_path), "--max-tokens", 6, "--temperature", 0)
    result = cli("run", "--batch", "in.jsonl", *flags, "--ray", address, cwd=tmp_path)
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
        clusters.connected(two_nodes, {"model": folder}) as cluster,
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


@pytest.mark.proof
def test_a_local_cluster_fills_an_index(retriever, tmp_path):
    documents = write_documents(tmp_path / "documents")
    result = cli("index", tmp_path / "index", documents, "-m", retriever(), "--ray", "local", "--json")
    assert json.loads(result.stdout)["added"] == 7
    assert "Warning" not in result.stderr


def test_a_dead_address_is_reported_at_once(folder):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with (
            pytest.raises(foveal.FovealError, match="Cannot reach Ray"),
            clusters.connected(address, {"model": folder}),
        ):
            pass


def test_ray_is_needed_only_for_the_flag(folder, tmp_path):
    write(tmp_path / "in.jsonl", [{"id": 1, "prompt": "Hi", "max_tokens": 1}])
    hidden = "import sys; sys.modules['ray'] = None; import foveal.__main__"
    command = [sys.executable, "-c", hidden, "run", "--batch", tmp_path / "in.jsonl", "-m", folder]
    assert subprocess.run(command, capture_output=True).returncode == 0
    result = subprocess.run([*command, "--ray", "local"], capture_output=True, text=True)
    assert result.returncode == 2 and "foveal[ray]" in result.stderr
