"""Getting MNIST, from a mirror on loopback or not at all."""

import gzip
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from hvdtrain import UserError, load_config, train
from hvdtrain.data import mnist
from tests.support import samples


@pytest.fixture
def mirror(monkeypatch):
    """Serves small files, whose checksums stand in for MNIST's."""
    folder, requests = samples.write_idx(Path("mirror"), 20, 10), []
    checksums = {
        name: hashlib.md5(gzip.decompress((folder / f"{name}.gz").read_bytes())).hexdigest() for name in mnist.MD5
    }
    monkeypatch.setattr(mnist, "MD5", checksums)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder.absolute())) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield (
            partial(mnist.locate, mirror=f"http://127.0.0.1:{server.server_port}", tell=print, on_progress=int),
            requests,
        )
        server.shutdown()


def test_jobs_that_start_together_download_once(mirror):
    locate, requests = mirror
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(locate, [False] * 4))
    assert len(requests) == 4 and folder != mnist.SAMPLE_DIR and locate(True) == folder


@pytest.mark.parametrize("content", [None, b"<html>busy</html>", gzip.compress(b"other digits", mtime=0)])
def test_a_bad_download_is_not_kept(content, mirror, monkeypatch):
    path = Path("mirror/train-images-idx3-ubyte.gz")
    path.write_bytes(content) if content else path.unlink()
    monkeypatch.setattr(mnist, "SAMPLE_DIR", Path("absent"))
    for _ in range(2):
        with pytest.raises(UserError, match=r"download failed.*train-images-idx3-ubyte.gz.*--data-dir"):
            mirror[0](False)


def test_offline_opens_no_connection(mirror):
    assert mirror[0](True) == mnist.SAMPLE_DIR and mirror[1] == []


def test_without_mnist_the_real_sample_is_learned_and_said_loudly(capsys):
    result = train(load_config("mnist.yaml", global_batch_size=64))
    assert "TRAINING ON A SAMPLE" in capsys.readouterr().out
    assert (result.summary["dataset"], result.summary["train_samples"]) == ("mnist-5k-sample", 4000)
    assert result.val_top1 > 90


def test_a_named_folder_never_falls_back_to_the_sample():
    Path("empty").mkdir()
    with pytest.raises(UserError, match="no images"):
        train(load_config("mnist.yaml", data_dir="empty"))
