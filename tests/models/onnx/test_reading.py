"""Finding and reading a file, and refusing one that is damaged or asks for too much."""

import os
import subprocess
import sys

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub import constants, hf_api

from models.fake_hub import FakeHub
from models.onnx.small_models import build, normal, save
from treadle import MissingFileError, OutOfMemoryError, TreadleError, WeightFileError
from treadle.models import ModelError, OnnxModel
from treadle_testkit import MockBackend

pytestmark = pytest.mark.anyio

W = normal(10, 12)
PRODUCT = "g(float[N, 10] x) => (float[N, 12] y) { y = MatMul(x, w) }"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def with_external_data(location="data", shape=W.shape, **entries):
    model = build(PRODUCT)
    tensor = model.graph.initializer.add(name="w", dims=shape, data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


async def weight_of(backend, source):
    async with OnnxModel(backend, source, warm=False, progress=False) as model:
        return (await model.run({"x": np.eye(10, dtype=np.float32)}))["y"]


async def test_external_data(mock_backend, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/data").write_bytes(b"abc" + W.tobytes() + b"def")
    path = save(with_external_data("more/data", offset=3, length=W.nbytes), tmp_path)
    assert (await weight_of(mock_backend, path) == W).all()


async def test_external_data_that_is_linked_as_in_the_hubs_cache(mock_backend, tmp_path):
    blobs, folder = (tmp_path / "models--a--b" / x for x in ("blobs", "snapshots/commit/onnx"))
    blobs.mkdir(parents=True)
    folder.mkdir(parents=True)
    (blobs / "1f").write_bytes(W.tobytes())
    (folder / "data").symlink_to("../../../blobs/1f")
    (folder / "model.onnx").symlink_to(save(with_external_data(), blobs))
    assert (await weight_of(mock_backend, folder / "model.onnx") == W).all()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_TOKEN", "mine")
    huggingface_hub.close_session()
    with FakeHub() as hub:
        for name, value in {
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        yield hub
    huggingface_hub.close_session()


async def test_a_file_on_the_hub_comes_with_its_data_and_nothing_else(mock_backend, hub):
    files = {"onnx/model.onnx": with_external_data().SerializeToString(), "onnx/data": W.tobytes()}
    hub.publish("owner/model", files | {"onnx/other.onnx": b"unwanted"}, "v2")
    assert (await weight_of(mock_backend, "owner/model/onnx/model.onnx@v2") == W).all()
    assert sorted(hub.downloaded) == sorted(files)
    with pytest.raises(MissingFileError, match=r"one of: onnx/model\.onnx, onnx/other\.onnx"):
        await weight_of(mock_backend, "owner/model/model.onnx@v2")


@pytest.mark.parametrize("location", ["../data", "{root}/data", "link", "up/data"])
async def test_external_data_outside_the_folder_is_refused(mock_backend, tmp_path, location):
    (tmp_path / "data").write_bytes(W.tobytes())
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "data")
    (folder / "up").symlink_to(tmp_path)
    path = save(with_external_data(location.format(root=tmp_path)), folder)
    with pytest.raises(WeightFileError, match="outside the model's folder"):
        await weight_of(mock_backend, path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"offset": 1}, "ends at byte 481"),
        ({"offset": -1}, "at -1"),
        ({"length": 8}, "needs 480 bytes"),
        ({"offset": "x"}, "not a number"),
        ({"shape": (10, 2**40)}, "has only 480"),
        ({"shape": (-10, -12)}, "its shape"),
        ({"location": "other"}, "'other' is missing"),
    ],
)
async def test_damaged_external_data(mock_backend, tmp_path, options, words):
    (tmp_path / "data").write_bytes(W.tobytes())
    with pytest.raises(WeightFileError, match=words):
        await weight_of(mock_backend, save(with_external_data(**options), tmp_path))


async def test_a_huge_tensor_meets_the_memory_limit_before_it_is_read(tmp_path):
    (tmp_path / "data").touch()
    os.truncate(tmp_path / "data", 40 << 30)  # It takes no room on the disk.
    async with MockBackend(memory_limit=1 << 20) as backend:
        with pytest.raises(OutOfMemoryError, match="'w' takes 42,949,672,960 bytes"):
            await weight_of(backend, save(with_external_data(shape=(10, 1 << 30)), tmp_path))


async def test_running_out_of_memory_leaves_no_weight_behind(tmp_path):
    text = "g(float[200000] x) => (float[200000] y) { y = Sum(x, a, b) }"
    path = save(build(text, a=normal(200_000), b=normal(200_000, seed=1)), tmp_path)
    async with MockBackend(memory_limit=1 << 20) as backend:
        with pytest.raises(OutOfMemoryError):
            await weight_of(backend, path)
        assert not backend.weights


async def test_a_file_cut_anywhere_is_refused(mock_backend, tmp_path):
    data, path = build(PRODUCT, w=W).SerializeToString(), tmp_path / "model.onnx"
    for length in range(0, data.index(b"com.microsoft") - 4, 7):
        path.write_bytes(data[:length])
        with pytest.raises(WeightFileError):
            await weight_of(mock_backend, path)


async def test_a_changed_byte_gives_a_result_or_an_error_of_treadles(mock_backend, tmp_path):
    text = """g(float[N, 10] x) => (float[N, 2] y) {
        c = Constant<value_ints=[0, -1]>()  r = Reshape(x, c)  t = Transpose<perm=[1, 0]>(w)
        p = Gemm<alpha=1.0>(r, t)  f = Cast<to=1>(p)  y = Softmax<axis=1>(f) }"""
    data, path = build(text, w=normal(2, 10)).SerializeToString(), tmp_path / "model.onnx"
    random, refused = np.random.default_rng(0), 0
    for at in range(len(data)):
        path.write_bytes(data[:at] + random.bytes(1) + data[at + 1 :])
        try:
            await weight_of(mock_backend, path)
        except TreadleError:
            refused += 1
    assert refused > len(data) // 3


async def test_a_tensor_with_too_few_bytes(mock_backend, tmp_path):
    model = build(PRODUCT, w=W)
    model.graph.initializer[0].dims[1] = 2**40
    with pytest.raises(WeightFileError, match="'w' is damaged"):
        await weight_of(mock_backend, save(model, tmp_path))


async def test_what_is_not_a_model(mock_backend, tmp_path):
    (pointer := tmp_path / "model.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    for source, error, words in [
        (pointer, WeightFileError, "git lfs pull"),
        (tmp_path, WeightFileError, "Name the .onnx file"),
        (tmp_path / "other.onnx", MissingFileError, "Check the path"),
    ]:
        with pytest.raises(error, match=words):
            await weight_of(mock_backend, source)


async def test_all_that_is_lacking_is_listed_at_load(mock_backend, tmp_path):
    text = """g(float[2, 2] x, string[1] s, int64[2, 2] n, bool flag, float[1, 1, 2, 2, 2] cube)
        => (float[?] y) {
        a = com.microsoft.Gelu(x)  b = StringConcat(s, s)  c = Gemm(n, n)  d = Cast<to=11>(x)
        e = Conv(cube, cube)  minus = Neg(d)
        y = If(flag) <then_branch = t() => (float[?] z) { z = local.Mine(x) },
                      else_branch = f() => (float[?] z) { z = Identity(x) }> }"""
    with pytest.raises(ModelError) as raised:
        await weight_of(mock_backend, save(build(text), tmp_path))
    assert set(str(raised.value).partition("lacks: ")[2].split("; ")) == {
        *("the operator com.microsoft.Gelu", "the operator StringConcat"),
        *("the operator local.Mine", "the type string", "the type float64"),
        *("Gemm on int64", "Conv along 3 axes"),
    }


@pytest.mark.parametrize(("opset", "words"), [(9, "Clip of opset 9"), (1000, "Upgrade")])
async def test_an_opset_out_of_range(mock_backend, tmp_path, opset, words):
    path = save(build("g(float[2] x) => (float[2] y) { y = Clip(x) }", opset), tmp_path)
    with pytest.raises(ModelError, match=words):
        await weight_of(mock_backend, path)


async def test_a_function_that_calls_itself(mock_backend, tmp_path):
    text = """g(float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F (x) => (y) { y = local.F(x) }"""
    with pytest.raises(WeightFileError, match="nest over 48 deep"):
        await weight_of(mock_backend, save(build(text), tmp_path))


def test_other_models_do_not_need_the_onnx_package():
    script = "import sys; sys.modules['onnx'] = None; from treadle.models import *"
    subprocess.run([sys.executable, "-c", script], check=True)
