"""Naming a model: folders, files, and the Hub with its cache."""

import asyncio
import io
import json
import os
import socket
import subprocess
import sys
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants, errors, hf_api
from safetensors.numpy import save

from models.fake_hub import FakeHub
from treadle.models import ModelError
from treadle.models import source as source_module
from treadle.models.source import locate
from treadle.models.threads import in_thread
from treadle.weights import inspect
from weights.writers import gaussian, write_gguf, write_safetensors, write_sharded

REPO = "owner/model"
LARGE = gaussian(1024, 1024)
PLAIN = {
    "config.json": b'{"layers": 2}',
    "1_Pooling/config.json": b'{"cls": true}',
    "model.safetensors": save({"w": LARGE}),
    "pytorch_model.bin": b"PK\x03\x04" + bytes(99),
    "onnx/model.onnx": b"unwanted",
}
SHARDS = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
SHARDED = {
    "model.safetensors.index.json": json.dumps(
        {"weight_map": {"a": SHARDS[0], "b": SHARDS[1]}}
    ).encode(),
    SHARDS[0]: save({"a": LARGE}),
    SHARDS[1]: save({"b": LARGE}),
    "consolidated.safetensors": save({"other": LARGE}),
}


def point_at(monkeypatch, url):
    """The client reads its settings as it is imported."""
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hf_api.api, "endpoint", url)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_TOKEN", "mine")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    huggingface_hub.close_session()
    with FakeHub() as hub:
        point_at(monkeypatch, hub.url)
        yield hub
    huggingface_hub.close_session()


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder"


def ggufs(folder, *names):
    """Each has one tensor, which is named for its file."""
    path = folder / "draft"
    return {name: write_gguf(path, {name: gaussian(2, 2)}).read_bytes() for name in names}


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture(params=["disk", "hub"])
def place(request, hub, folder):
    """Puts files in one place or the other, and gives the model's name."""

    def put(files):
        if request.param == "disk":
            return str(fill(folder, files))
        hub.publish(REPO, files)
        return REPO

    return put


def test_a_model_gives_its_files_and_weights(place):
    source = locate(place(PLAIN))
    assert not source.is_gguf
    assert source.json("config.json") == {"layers": 2}
    assert source.within("1_Pooling").json("config.json") == {"cls": True}
    assert source.within("").has("1_Pooling/config.json")
    assert (source.has("1_Pooling"), source.text("absent"), source.json("a/b")) == (
        False,
        None,
        None,
    )
    assert source.inspect().tensors["w"].shape == LARGE.shape
    assert inspect(source.download()) == source.inspect()


def test_a_subfolder_has_its_own_weights(place, hub):
    source = locate(place(PLAIN | {"2_Dense/model.safetensors": save({"dense": gaussian(2, 2)})}))
    source.inspect()
    assert list(inspect(source.within("2_Dense").download()).tensors) == ["dense"]
    assert "model.safetensors" not in hub.downloaded
    with pytest.raises(ModelError, match="3_Dense does not exist"):
        source.within("3_Dense").inspect()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_make_no_difference(folder, encoding):
    source = locate(fill(folder, {"a.json": '{\r\n"city": "Köln"}\r\n'.encode(encoding)}))
    assert source.text("a.json") == '{\n"city": "Köln"}\n'
    assert source.json("a.json") == {"city": "Köln"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"a": ', "is not valid JSON"),
        (b"[" * 100_000, "is not valid JSON"),
        (b"null", "holds only null"),
        (b'"K\xf6ln"', "is not text.*UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(folder, data, message):
    with pytest.raises(ModelError, match=f"folder: config.json {message}"):
        locate(fill(folder, {"config.json": data})).json("config.json")


def test_a_broken_link_is_not_taken_for_an_absent_file(folder):
    (folder / "config.json").symlink_to("gone")
    with pytest.raises(ModelError, match=r"config\.json cannot be read"):
        locate(folder).json("config.json")


def test_text_past_the_limit_is_refused_unread(place, hub, monkeypatch):
    monkeypatch.setattr(source_module, "MAX_TEXT_BYTES", 5)
    with pytest.raises(ModelError, match="has 13 bytes, but the limit is 5"):
        locate(place(PLAIN)).text("config.json")
    assert not hub.sent


def test_names_from_a_models_files_stay_within_it(place):
    index = json.dumps({"weight_map": {"w": "../model.safetensors"}}).encode()
    source = locate(place({"model.safetensors.index.json": index}))
    for name in "../x", "a/../../x", "/x", "..\\x", "C:x", "a\0b", 3:
        for use in source.has, source.text, source.within:
            with pytest.raises(ModelError, match="within the model"):
                use(name)
    with pytest.raises(ModelError, match="outside the index's folder"):
        source.inspect()


def test_a_weight_file_brings_its_folder_and_a_shard_brings_the_rest(folder):
    fill(folder, {"config.json": b"{}"})
    shards = write_sharded(folder, [{"a": gaussian(2)}, {"b": gaussian(2)}])
    other = write_safetensors(folder / "other.safetensors", {"c": gaussian(2)})
    assert list(locate(shards[1]).inspect().tensors) == ["a", "b"]
    assert list(locate(other).inspect().tensors) == ["c"]
    assert locate(other).json("config.json") == {}


def test_a_gguf_is_known_by_its_content_and_owns_no_other_file(folder):
    fill(folder, {"config.json": b"{}", "adapter_config.json": b"{}"})
    source = locate(write_gguf(folder / "sha256-1234", {"w": gaussian(2)}))
    assert (source.is_gguf, source.json("config.json")) == (True, None)


def test_one_gguf_needs_no_choice(place, tmp_path):
    source = locate(place(ggufs(tmp_path, "m-Q8_0.gguf", "mmproj-F16.gguf", "imatrix.gguf")))
    assert source.is_gguf
    assert list(inspect(source.download()).tensors) == ["m-Q8_0.gguf"]


def test_several_ggufs_are_listed(place, tmp_path):
    with pytest.raises(ModelError, match=r"several.*m-Q4_0\.gguf, m-Q8_0\.gguf"):
        locate(place(ggufs(tmp_path, "m-Q8_0.gguf", "m-Q4_0.gguf")))


def test_safetensors_come_before_a_gguf_beside_them(place, tmp_path):
    assert not locate(place(SHARDED | ggufs(tmp_path, "m.gguf"))).is_gguf


def test_an_adapter_is_refused_even_beside_base_weights(place):
    with pytest.raises(ModelError, match=r"LoRA adapter \(adapter_config.json\)"):
        locate(place(PLAIN | {"adapter_config.json": b"{}"}))


def test_a_gguf_adapter_is_refused_before_it_is_downloaded(place, hub, tmp_path):
    path = write_gguf(tmp_path / "m", {"w": gaussian(2)}, lambda writer: writer.add_type("adapter"))
    with pytest.raises(ModelError, match="LoRA adapter"):
        locate(place({"m.gguf": path.read_bytes()})).download()
    assert not hub.downloaded


def test_pickles_are_refused_before_they_are_downloaded(place, hub):
    source = locate(place({"pytorch_model.bin": PLAIN["pytorch_model.bin"]}))
    with pytest.raises(ModelError, match=r"pytorch_model\.bin.*pickle.*safetensors or GGUF"):
        source.download()
    assert not hub.downloaded


@pytest.mark.parametrize(
    "name",
    [
        "./a/b",
        "~/no/such",
        "a/b/c",
        "gpt2",
        "a/b.gguf",
        "a/b.safetensors",
        "a/b@../c",
        "a/b/../c.gguf",
        "a\0",
    ],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, name):
    with pytest.raises(ModelError, match="not a file, a folder or a Hub name"):
        locate(name)
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/modle", "no file or folder.*Check the spelling.*private"),
        ("owner/model@v9", "no such revision"),
        ("owner/model:Q4_0", "no such GGUF"),
        ("owner/gated", "gated. Ask for access at .*/owner/gated.*HF_TOKEN"),
    ],
)
def test_a_name_that_the_hub_refuses_gets_the_cure(hub, name, message):
    hub.publish(REPO, PLAIN)
    hub.publish("owner/gated", PLAIN)
    hub.tokens["owner/gated"] = "another"
    with pytest.raises(ModelError, match=message):
        locate(name).json("config.json")
    with pytest.raises(ModelError, match=message):
        locate(name).inspect()


def test_a_hub_that_cannot_be_reached_is_named(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(monkeypatch, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(ModelError, match=r"not in the cache.*cannot be reached"):
            locate(REPO)


def test_the_users_token_opens_a_gated_model(hub):
    hub.publish(REPO, PLAIN)
    hub.tokens[REPO] = "mine"
    assert list(inspect(locate(REPO).download()).tensors) == ["w"]


def test_inspecting_reads_only_headers_and_downloading_only_what_is_needed(hub):
    hub.publish(REPO, SHARDED)
    source = locate(REPO)
    assert source.inspect().parameters == 2 * LARGE.size
    assert hub.sent.total() < LARGE.nbytes / 10
    source.download()
    assert hub.downloaded == ["model.safetensors.index.json", *SHARDS]


@pytest.mark.parametrize("is_plain_mirror", [True, False])
def test_a_split_gguf_with_a_long_header_is_inspected_in_place(hub, folder, is_plain_mirror):
    words = [f"word {number}" for number in range(30_000)]
    tensors, options = {"a": LARGE, "b": LARGE}, {"split_max_tensors": 1, "small_first_shard": True}
    write_gguf(
        folder / "m-Q4_0.gguf", tensors, lambda writer: writer.add_token_list(words), **options
    )
    files = {f"Q4_0/{path.name}": path.read_bytes() for path in sorted(folder.iterdir())}
    hub.publish(REPO, files)
    hub.honours_ranges = hub.lists_sizes = not is_plain_mirror
    source = locate(f"{REPO}:Q4_0")
    assert source.inspect().metadata["tokenizer.ggml.tokens"] == words
    assert not hub.downloaded
    assert list(inspect(source.download()).tensors) == ["a", "b"]
    assert sorted(hub.downloaded) == list(files)


@pytest.mark.parametrize(
    ("suffix", "file"),
    [
        (":Q4_K", "m.Q4_K.gguf"),
        (":q4_k_m", "m.Q4_K_M.gguf"),
        (":F16", "m-f16.gguf"),
        ("/more/m-bf16.gguf", "more/m-bf16.gguf"),
        (":Q8_0@v1", "old-Q8_0.gguf"),
        ("@v1:Q8_0", "old-Q8_0.gguf"),
        ("/old-Q8_0.gguf@v1", "old-Q8_0.gguf"),
        ("@v1/old-Q8_0.gguf", "old-Q8_0.gguf"),
    ],
)
def test_a_gguf_is_chosen_by_its_quantization_or_file(hub, tmp_path, suffix, file):
    names = "m.Q4_K.gguf", "m.Q4_K_M.gguf", "m-f16.gguf", "more/m-bf16.gguf", "mmproj-f16.gguf"
    hub.publish(REPO, ggufs(tmp_path, *names))
    hub.publish(REPO, ggufs(tmp_path, "old-Q8_0.gguf"), "v1")
    assert list(inspect(locate(REPO + suffix).download()).tensors) == hub.downloaded == [file]


def test_a_gguf_that_was_published_after_the_cached_commit_is_found(hub, tmp_path):
    hub.publish(REPO, ggufs(tmp_path, "m-Q4_0.gguf"))
    locate(REPO).download()
    hub.publish(REPO, ggufs(tmp_path, "m-Q4_0.gguf", "m-Q8_0.gguf"))
    with pytest.raises(ModelError, match=r"no such GGUF.*m-Q8_0"):
        locate(f"{REPO}:Q9_0")
    assert locate(f"{REPO}:Q4_0").inspect().tensors["m-Q4_0.gguf"].file.is_file()
    assert list(locate(f"{REPO}:Q8_0").inspect().tensors) == ["m-Q8_0.gguf"]


def test_all_files_come_from_one_commit(hub):
    first = hub.publish(REPO, PLAIN)
    source = locate(REPO)
    second = hub.publish(REPO, SHARDED | {"config.json": b"{}"})
    hub.publish(REPO, PLAIN | {"config.json": b"[]"}, "refs/pr/1")
    assert source.json("config.json") == {"layers": 2}
    assert source.download().name == first
    assert locate(f"{REPO}@{second}").json("config.json") == {}
    assert locate(f"{REPO}@refs/pr/1").json("config.json") == []


def test_a_cached_model_starts_with_no_request_and_no_http_client(hub):
    hub.publish(REPO, PLAIN)
    locate(REPO).json("config.json")
    locate(REPO).download()
    hub.requests.clear()
    script = f"""
import sys
from treadle.models.source import locate
source = locate({REPO!r})
assert source.json("config.json") and not source.has("absent") and source.download().is_dir()
assert not {{"httpx2", "huggingface_hub.file_download"}} & set(sys.modules)
"""
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
    assert not hub.requests


def test_the_rest_of_a_partly_cached_model_is_fetched(hub):
    hub.publish(REPO, PLAIN)
    for name in "config.json", "model.safetensors":
        huggingface_hub.hf_hub_download(REPO, name)
    hub.publish(REPO, SHARDED)  # The branch moves on, but the rest must match what is cached.
    assert locate(REPO).json("1_Pooling/config.json") == {"cls": True}


def test_offline_a_file_that_is_not_cached_is_told_from_one_that_does_not_exist(hub, go_offline):
    hub.publish(REPO, SHARDED | {"1_Pooling/config.json": b"{}"})
    huggingface_hub.snapshot_download(REPO, allow_patterns=["*.index.json", SHARDS[0]])
    go_offline()
    hub.requests.clear()
    source = locate(REPO)
    assert source.json("modules.json") is None
    with pytest.raises(ModelError, match=r"1_Pooling/config\.json is not in the cache.*OFFLINE"):
        source.json("1_Pooling/config.json")
    with pytest.raises(ModelError, match=f"{SHARDS[1]} is not in the cache.*OFFLINE"):
        source.download()
    with pytest.raises(ModelError, match=r"not in the cache.*OFFLINE"):
        locate("owner/other")
    assert not hub.requests


def test_offline_with_no_list_of_files_nothing_is_assumed_absent(hub, go_offline):
    hub.publish(REPO, PLAIN)
    huggingface_hub.hf_hub_download(REPO, "model.safetensors")
    with pytest.raises(errors.EntryNotFoundError):
        huggingface_hub.hf_hub_download(REPO, "adapter_config.json")
    go_offline()
    source = locate(REPO)
    assert list(inspect(source.download()).tensors) == ["w"]
    with pytest.raises(ModelError, match=r"1_Pooling/config\.json.*not in the cache"):
        source.has("1_Pooling/config.json")


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_progress_shows_only_on_a_terminal(hub, monkeypatch, terminal, progress):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    hub.publish(REPO, PLAIN)
    monkeypatch.setattr(sys, "stderr", Screen())
    locate(REPO).download(progress)
    assert ("model.safetensors" in sys.stderr.getvalue()) == (terminal and progress)


@pytest.mark.asyncio
async def test_cancelling_ends_a_download_and_leaves_no_part_of_it(hub, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    hub.publish(REPO, PLAIN)
    source = await in_thread(locate, REPO)
    file = (await in_thread(source.inspect)).tensors["w"].file
    started, cancelled, ended = (threading.Event() for _ in range(3))

    def send_after_cancelling(stream, body):
        started.set()
        cancelled.wait()
        stream.write(body)

    def download():
        try:
            source.download()
        finally:
            ended.set()

    usual, hub.send_body = hub.send_body, send_after_cancelling
    task = asyncio.create_task(in_thread(download))
    await asyncio.to_thread(started.wait)
    task.cancel()
    await asyncio.wait([task])
    cancelled.set()
    await asyncio.to_thread(ended.wait)
    assert not file.exists()
    assert not list((file.parents[2] / "blobs").iterdir())
    hub.send_body = usual
    await in_thread(source.download)
    assert file.read_bytes() == PLAIN["model.safetensors"]
