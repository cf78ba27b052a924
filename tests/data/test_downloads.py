"""Getting MNIST and CIFAR-10, from a mirror on loopback or not at all."""

import base64
import errno
import fcntl
import gzip
import hashlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from hvdtrain import UserError, load_config, train
from hvdtrain.data.downloads import cifar10, mnist
from hvdtrain.files import cache_dir
from tests.support import samples


@pytest.fixture
def server(monkeypatch):
    """The URL of the folder `mirror`, and the paths that were asked for."""
    requests = []
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=Path("mirror").absolute())) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.fixture
def mirror(server, monkeypatch):
    """Serves small files, whose checksums stand in for MNIST's."""
    folder = samples.write_idx(Path("mirror"), 20, 10)
    checksums = {
        name: hashlib.md5(gzip.decompress((folder / f"{name}.gz").read_bytes())).hexdigest() for name in mnist.MD5
    }
    monkeypatch.setattr(mnist, "MD5", checksums)
    url, requests = server
    return partial(mnist.locate, mirror=url, tell=print, on_progress=int), requests


@pytest.fixture
def cifar_files(monkeypatch):
    """Small batches, whose checksums stand in for CIFAR-10's, and their archive on the mirror."""
    pixels = np.random.RandomState(0).randint(0, 256, (len(cifar10.MD5), 2, 3072), np.uint8)
    contents = {name: {"data": rows, "labels": [0, 1]} for name, rows in zip(cifar10.MD5, pixels, strict=True)}
    contents["batches.meta"] = {"label_names": ["cat", "dog"]}
    files = {f"cifar-10-batches-py/{name}": pickle.dumps(content) for name, content in contents.items()}
    monkeypatch.setattr(cifar10, "MD5", {Path(name).name: hashlib.md5(files[name]).hexdigest() for name in files})
    serve_archive(files | {"../readme.html": b"more"})
    return files


def serve_archive(files):
    samples.write_files(Path("mirror"), {cifar10.ARCHIVE: samples.tar_bytes(files, "w:gz")})


def test_jobs_that_start_together_download_once(mirror):
    locate, requests = mirror
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(locate, [False] * 4))
    assert len(requests) == 4 and folder != mnist.SAMPLE_DIR and locate(True) == folder


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_does_not_stop_a_download(code, mirror, monkeypatch):
    def refuse(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    samples.write_files(cache_dir(), {"mnist/.lock": b""})  # as a job that was killed leaves it
    locate, requests = mirror
    assert locate(False) == cache_dir() / "mnist"
    assert len(requests) == 4


@pytest.mark.parametrize("content", [None, b"<html>busy</html>", gzip.compress(b"other digits", mtime=0)])
def test_a_bad_download_is_not_kept(content, mirror, monkeypatch):
    path = Path("mirror/train-images-idx3-ubyte.gz")
    path.write_bytes(content) if content else path.unlink()
    monkeypatch.setattr(mnist, "SAMPLE_DIR", Path("absent"))
    for _ in range(2):
        with pytest.raises(UserError, match=r"download failed.*train-images-idx3-ubyte.gz.*--data-dir"):
            mirror[0](False)


def test_a_mirror_s_password_is_sent_and_never_shown(mirror, server, monkeypatch):
    logins, said = [], []
    monkeypatch.setattr(
        SimpleHTTPRequestHandler, "log_error", lambda self, *_: logins.append(self.headers["Authorization"])
    )
    with pytest.raises(UserError) as raised:  # a mirror that fails is no reason to train on the sample
        mirror[0](False, mirror=server[0].replace("//", "//name:made-up@") + "/absent", tell=said.append)
    said.append(str(raised.value))
    assert logins == [f"Basic {base64.b64encode(b'name:made-up').decode()}"]
    assert "404" in str(said) and "made-up" not in str(said)


def test_offline_opens_no_connection(mirror):
    assert mirror[0](True) == mnist.SAMPLE_DIR and mirror[1] == []


@pytest.mark.ci
def test_without_mnist_the_real_sample_is_learned_and_said_loudly(capsys):
    result = train(load_config("mnist.yaml", global_batch_size=64))
    assert "TRAINING ON A SAMPLE" in capsys.readouterr().out
    assert (result.summary["dataset"], result.summary["train_samples"]) == ("mnist-5k-sample", 4000)
    assert result.val_top1 > 90


def test_a_named_folder_never_falls_back_to_the_sample():
    Path("empty").mkdir()
    with pytest.raises(UserError, match="no images"):
        train(load_config("mnist.yaml", data_dir="empty"))


def test_cifar_10_is_downloaded_once_and_trained_on(server, cifar_files, monkeypatch):
    url, requests = server
    monkeypatch.delenv("HVDTRAIN_OFFLINE", raising=False)
    monkeypatch.setenv("HVDTRAIN_CIFAR10_MIRROR", url)
    result = train(load_config("cifar10.yaml", batch_size=10, max_steps=1)).summary
    assert (result["dataset"], result["train_samples"], result["val_samples"]) == ("cifar10", 10, 2)
    folder = cifar10.locate(False, url, print, int)
    assert requests == [f"/{cifar10.ARCHIVE}"] and {path.name for path in folder.iterdir()} == {".lock", *cifar10.MD5}


@pytest.mark.parametrize("why", ["test_batch has the wrong checksum", "has no test_batch", "not a gzip", "offline"])
def test_without_a_whole_cifar_10_the_fix_is_named(why, server, cifar_files):
    url, requests = server
    others = {name: content for name, content in cifar_files.items() if "test" not in name}
    serve_archive(others | ({"test_batch": b"other"} if "checksum" in why else {}))
    if "gzip" in why:
        Path("mirror", cifar10.ARCHIVE).write_text("<html>busy</html>")
    for _ in range(2):
        with pytest.raises(UserError, match=f"{why}.*Unpack .* in ./data"):
            cifar10.locate(why == "offline", url, print, int)
    samples.write_files(Path("data"), cifar_files)
    assert cifar10.locate(False, url, print, int) == Path(cifar10.UNPACKED).absolute()
    assert len(requests) == (0 if why == "offline" else 2)
