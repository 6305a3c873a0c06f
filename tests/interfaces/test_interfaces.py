import inspect
import pickle

import numpy as np
import pydantic
import pytest

import treadle
from treadle import BackendRequirements, DataType, Device, LaunchConfig, QuantType
from treadle.ops import PUBLIC
from treadle_testkit import MockBackend


def test_value_types_take_every_spelling():
    assert {DataType(x) for x in ("Float16", np.float16, np.dtype(">f2"))} == {DataType.FLOAT16}
    assert DataType(DataType.BFLOAT16.numpy) is DataType.BFLOAT16
    assert [QuantType(x) for x in ("q4_k", 41, "Q1_0_g128")] == [12, 41, 41]
    assert Device("CUDA") == Device("cuda:0") == "cuda:0"
    assert (Device("cuda:3").kind, Device("cuda:3").index) == ("cuda", 3)


@pytest.mark.parametrize(
    ("kind", "value"),
    [(DataType, "float"), (DataType, None), (QuantType, 4), (Device, "cuda:-1"), (Device, 0)],
)
def test_value_types_refuse_the_rest(kind, value):
    with pytest.raises(treadle.InvalidArgumentError, match="Use "):
        kind(value)


@pytest.mark.parametrize("dtype", DataType)
def test_a_dtype_equals_its_name_and_its_numpy_type_and_no_other(dtype):
    for other in DataType:
        for spelling in other, other.value, other.numpy, other.numpy.type:
            assert (dtype == spelling) is (spelling == dtype) is (dtype is other)
            assert (dtype != spelling) is (spelling != dtype) is (dtype is not other)
    assert dtype not in (np.float64, float, object, None, 4)
    assert {dtype.value: 1}[dtype] == {dtype: 1}[dtype.value] == 1


def test_a_quantized_type_equals_its_name_and_its_id():
    for spelling in "q8_0", "Q8_0", 8:
        assert (spelling == QuantType.Q8_0, spelling != QuantType.Q8_0) == (True, False)
        assert (spelling == QuantType.Q4_0, spelling != QuantType.Q4_0) == (False, True)
    assert {8: 1}[QuantType.Q8_0] == 1


def test_a_launch_covers_every_element():
    assert LaunchConfig.for_n_elements(1024) == LaunchConfig((4, 1, 1), (256, 1, 1))
    assert LaunchConfig.for_n_elements(1025).grid_dim == (5, 1, 1)
    with pytest.raises(treadle.InvalidArgumentError):
        LaunchConfig((0, 1, 1), (1, 1, 1))


def test_a_flag_is_never_true_without_its_dtype():
    fields = MockBackend().capabilities().model_dump() | {"supported_dtypes": ["int8", "float16"]}
    can = treadle.BackendCapabilities(**fields | {"supports_int8": False})
    assert (can.supports_fp16, can.supports_bf16, can.supports_int8) == (True, False, False)
    assert can == can.model_validate_json(can.model_dump_json(exclude_defaults=True))


def test_flags_follow_the_dtypes_and_ops_of_a_copy():
    can = MockBackend().capabilities()
    fewer = can.model_copy(update={"supported_dtypes": can.supported_dtypes - {"bfloat16"}})
    assert (fewer.supports_bf16, fewer.supports_fp16) == (False, True)
    assert not fewer.model_copy(update={"supports_bf16": True}).supports_bf16
    assert fewer.model_copy(update={"supported_dtypes": can.supported_dtypes}) == can
    assert not can.model_copy(update={"supported_ops": ["add"]}).supports_paged_attention
    turned_off = can.model_copy(update={"supports_int8": False})
    assert not turned_off.model_copy(update={"total_memory": 1}).supports_int8


def test_a_copy_is_checked_as_a_new_model_is():
    assert BackendRequirements().model_copy(update={"memory": "1KiB"}).memory == 1024
    for update in {"ops": ["softmx"]}, {"devise": "cpu"}:
        with pytest.raises(pydantic.ValidationError):
            BackendRequirements().model_copy(update=update)


@pytest.mark.parametrize(
    ("name", "cure"),
    [("softmx", "mean 'softmax'"), ("RMSNorm", "mean 'rms_norm'"), ("fft", "one of: abs, acos")],
)
def test_an_unknown_op_is_refused_with_the_nearest_name(name, cure):
    with pytest.raises(pydantic.ValidationError, match=cure):
        BackendRequirements(ops=["add", name])
    assert BackendRequirements(ops=list(PUBLIC)).ops == set(PUBLIC)


def test_unmet_lists_every_shortfall():
    limits = {"supported_quant_types": [], "max_batch_size": 8, "max_sequence_length": 64}
    limits["supports_paged_attention"] = False
    can = MockBackend(gpu="t4", memory_limit=1000, capabilities=limits).capabilities()
    need = BackendRequirements(
        device="cuda:1",
        dtypes=[np.float16, "BFloat16"],
        quant_types=["q4_k"],
        ops=["linear", "write_kv"],
        features=["graphs", "supports_tensor_parallelism"],
        batch_size=9,
        sequence_length=64,
        memory="1KiB",
    )
    assert can.unmet(need) == [
        "needs device cuda:1, has cuda:0",
        "lacks dtype bfloat16",
        "lacks quantized type Q4_K",
        "lacks op write_kv",
        "lacks feature tensor_parallelism",
        "needs a batch size of 9, allows 8",
        "needs 1024 bytes of memory, allows 1000",
    ]


@pytest.mark.parametrize("fields", [{"feature": ["fp16"]}, {"features": ["fp8"]}, {"dtypes": [3]}])
def test_an_unknown_requirement_is_an_error(fields):
    with pytest.raises(pydantic.ValidationError):
        BackendRequirements(**fields)


def test_models_are_frozen_and_survive_json(mock_backend):
    for model in mock_backend.capabilities(), mock_backend.status(), mock_backend.memory.info():
        assert type(model).model_validate_json(model.model_dump_json()) == model
        assert pickle.loads(pickle.dumps(model)) == model
        assert model.model_json_schema()["properties"]
        with pytest.raises(pydantic.ValidationError, match="frozen"):
            setattr(model, next(iter(type(model).model_fields)), None)


def test_an_error_keeps_its_fields_between_processes():
    error = pickle.loads(pickle.dumps(treadle.OutOfMemoryError("full", 1, 2, 3)))
    assert (str(error), error.requested, error.used, error.limit) == ("full", 1, 2, 3)


def test_the_ops_protocol_and_the_rules_agree():
    def parameters(signature):
        return [(p.name, p.default) for p in signature.parameters.values() if p.name != "self"]

    declared = {
        name: parameters(inspect.signature(method))
        for name, method in inspect.getmembers(treadle.TensorOps)
        if not name.startswith("_")
    }
    assert declared == {name: parameters(op.signature) for name, op in PUBLIC.items()}
