"""What `Encoder` promises to a service."""

import threading

import anyio
import anyio.lowlevel
import numpy as np
import pytest

import treadle
from models.encoders.cases import EVERY_MODULE, NEW_CROSS_ENCODER, classifier, pooled
from treadle import (
    InvalidArgumentError,
    JobCancelledError,
    KernelError,
    NotInitializedError,
    OutOfRangeError,
    QuantType,
    UnsupportedError,
)
from treadle.cpu import executable, plan
from treadle.models import Encoder, ModelError, Tokenizer, requirements
from treadle.serving import OverloadedError
from treadle_testkit import MockBackend, no_leaks, write_checkpoint

pytestmark = pytest.mark.anyio

on_one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])
START, END = 0, 2


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("bert"), "bert", max_position_embeddings=32)


@pytest.fixture
async def encoder(mock_backend, bert):
    async with Encoder(mock_backend, bert, pass_tokens=32, warm=False) as encoder:
        mock_backend.calls.clear()
        yield encoder


def pass_sizes(backend):
    """How many texts each pass had."""
    return [call.shapes[0][0] for call in backend.calls.find("download")]


async def until_queued(encoder, calls):
    with anyio.fail_after(30):
        while encoder.queued < calls:
            await anyio.lowlevel.checkpoint()


@on_one_loop
async def test_it_fits_the_limits_of_its_backend(encoder, bert):
    texts = ["abc"] * 7 + ["defg", "hijk"]
    limited = MockBackend(capabilities={"max_batch_size": 3, "max_sequence_length": 12})
    async with limited, Encoder(limited, bert) as small:
        np.testing.assert_allclose(await small.embed(texts), await encoder.embed(texts), atol=1e-6)
        with pytest.raises(UnsupportedError, match=r"a sequence of 13 \(at most 12\)"):
            await small.embed(["x" * 11])


class TestInputs:
    async def test_text_too_long_is_an_error_with_its_place_and_both_counts(self, encoder):
        with pytest.raises(InvalidArgumentError, match=r"input 300 has 42 tokens.* at most 32"):
            await encoder.embed(["a"] * 300 + ["x" * 40])
        with pytest.raises(InvalidArgumentError, match=r"input 1 has 33 tokens.* at most 32"):
            await encoder.embed(["a", [5] * 33])
        assert pass_sizes(encoder.backend) == []

    async def test_truncate_keeps_the_start(self, encoder):
        cut = await encoder.embed(["x" * 30 + "tail", [5] * 32 + [6]], truncate=True)
        np.testing.assert_allclose(cut, await encoder.embed(["x" * 30, [5] * 32]), atol=1e-5)

    async def test_a_text_its_tokens_and_its_ids_give_one_vector(self, encoder, bert):
        ids = [START, *(await Tokenizer.load(bert)).encode("loom"), END]
        (tokens,) = await encoder.tokenize(["loom"])
        assert tokens.ids.tolist() == ids
        vectors = await encoder.embed(iter(["loom", tokens, ids, np.array(ids, np.uint16)]))
        np.testing.assert_allclose(vectors, vectors[[0, 0, 0, 0]], atol=1e-5)

    async def test_tokens_keep_their_types_and_their_prompts_length(self, mock_backend, tmp_path):
        async with Encoder(
            mock_backend, pooled(include_prompt=False).write(tmp_path), warm=False
        ) as encoder:
            items = ["text", ("one", "two")]
            tokens = await encoder.tokenize(items, prompt="Ask: ")
            assert (await encoder.embed(tokens) == await encoder.embed(items, prompt="Ask: ")).all()

    @on_one_loop
    @pytest.mark.parametrize(
        ("texts", "error", "message"),
        [
            ("text", InvalidArgumentError, "a list of texts"),
            (None, InvalidArgumentError, "a list of texts"),
            ({"text": "a"}, InvalidArgumentError, "a list of texts"),
            (["a", None], InvalidArgumentError, "input 1 must be a text"),
            ([b"a"], InvalidArgumentError, "input 0 must be a text"),
            ([("a",)], InvalidArgumentError, "input 0 must be a text"),
            ([("a", "b", "c")], InvalidArgumentError, "input 0 must be a text"),
            ([("a", 1)], InvalidArgumentError, "must be a str"),
            ([[1.5]], InvalidArgumentError, "input 0 must be a text"),
            ([[1, [2]]], InvalidArgumentError, "input 0 must be a text"),
            ([[]], InvalidArgumentError, "input 0 has no tokens"),
            (["\ud800"], InvalidArgumentError, "surrogate"),
            ([[5, 260]], OutOfRangeError, "id 260.* 0 to 259"),
            ([[-1]], OutOfRangeError, "id -1"),
            ([[2**32 + 5]], OutOfRangeError, "id 4294967301"),
        ],
        ids=ascii,
    )
    async def test_bad_input_is_refused_with_its_cause(self, encoder, texts, error, message):
        with pytest.raises(error, match=message):
            await encoder.embed(texts)

    async def test_an_unknown_prompt_is_refused_with_those_there_are(self, encoder):
        with pytest.raises(InvalidArgumentError, match=r"'passage'.*\['document', 'query'\]"):
            await encoder.embed(["a"], prompt_name="passage")

    async def test_no_texts_give_no_rows(self, encoder):
        vectors = await encoder.embed([])
        assert (vectors.shape, vectors.dtype) == ((0, 64), np.float32)

    @on_one_loop
    @pytest.mark.integration
    async def test_a_hundred_thousand_texts_come_back_in_order(self, mock_backend, tmp_path):
        small = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
        write_checkpoint(tmp_path, "bert", num_hidden_layers=1, **small)
        kinds = ["ab", "", "c"]
        which = np.random.default_rng(0).integers(len(kinds), size=100_000)
        async with Encoder(mock_backend, tmp_path, warm=False) as encoder:
            vectors = await encoder.embed([kinds[at] for at in which])
            np.testing.assert_allclose(vectors, (await encoder.embed(kinds))[which], atol=1e-5)

    async def test_tokenizing_stays_off_the_loop(self, encoder, monkeypatch):
        threads, encode = [], Tokenizer.encode_inputs

        def noting(*arguments):
            threads.append(threading.current_thread())
            return encode(*arguments)

        monkeypatch.setattr(Tokenizer, "encode_inputs", noting)
        await encoder.embed(["a"])
        assert len(threads) == 1
        assert threads[0] is not threading.current_thread()


class TestSharing:
    async def test_concurrent_calls_share_a_pass_and_get_their_own_rows(self, encoder):
        texts, got = ["ab", "c", "def", ""], {}

        async def embed(text):
            (got[text],) = await encoder.embed([text])

        gate = encoder.backend.script.gate("embedding")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(embed, "first")
            await gate.reached()
            for text in texts:
                tasks.start_soon(embed, text)
            await until_queued(encoder, len(texts))
            gate.release()
        assert pass_sizes(encoder.backend) == [1, 4]
        alone = [(await encoder.embed([text]))[0] for text in texts]
        np.testing.assert_allclose([got[text] for text in texts], alone, atol=1e-5)

    async def test_a_short_call_does_not_wait_for_a_long_one(self, encoder):
        passes_before = []

        async def short():
            await encoder.embed(["a"])
            passes_before.append(len(pass_sizes(encoder.backend)))
            tasks.cancel_scope.cancel()

        gate = encoder.backend.script.gate("embedding")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(encoder.embed, ["x" * 14] * 200)
            await gate.reached()
            tasks.start_soon(short)
            await until_queued(encoder, 1)
            gate.release()
        assert passes_before[0] <= 4

    async def test_other_work_on_the_backend_waits_for_one_pass(self, encoder):
        backend, passes_before = encoder.backend, []
        gate = backend.script.gate("embedding")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(encoder.embed, ["x" * 14] * 20)
            await gate.reached()
            tasks.start_soon(backend.run, lambda: passes_before.append(len(pass_sizes(backend))))
            await anyio.wait_all_tasks_blocked()
            gate.release()
        assert (passes_before, len(pass_sizes(backend))) == ([1], 10)

    async def test_a_text_that_fails_on_the_backend_fails_only_its_own_call(self, encoder):
        (tokens,), outcomes = await encoder.tokenize(["a"]), {}

        async def embed(name, item):
            try:
                outcomes[name] = len(await encoder.embed([item]))
            except OutOfRangeError:
                outcomes[name] = "failed"

        gate = encoder.backend.script.gate("embedding")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(embed, "first", "a")
            await gate.reached()
            tasks.start_soon(embed, "bad", tokens._replace(type_ids=tokens.type_ids + 9))
            tasks.start_soon(embed, "good", "b")
            await until_queued(encoder, 2)
            gate.release()
        assert outcomes == {"first": 1, "bad": "failed", "good": 1}

    async def test_cancelling_stops_the_work(self, encoder):
        gate = encoder.backend.script.gate("attention")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(encoder.embed, ["x" * 14] * 20)
            await gate.reached()
            tasks.cancel_scope.cancel()
        await encoder.backend.synchronize()
        gate.release()
        await encoder.embed(["a"])
        assert pass_sizes(encoder.backend) == [1]

    async def test_too_many_calls_are_turned_away(self, mock_backend, bert):
        async with Encoder(mock_backend, bert, max_calls=1, warm=False) as encoder:
            gate = mock_backend.script.gate("embedding")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(encoder.embed, ["a"])
                await gate.reached()
                with pytest.raises(OverloadedError):
                    await encoder.embed(["b"])
                gate.release()
            assert len(await encoder.embed(["b"])) == 1


class TestLifetime:
    async def test_leaving_frees_everything(self, mock_backend, tmp_path):
        with no_leaks(mock_backend):
            async with Encoder(mock_backend, EVERY_MODULE.write(tmp_path)) as encoder:
                mock_backend.calls.clear()
                for _ in range(2):
                    await encoder.embed(["a length that recurs"])
                mock_backend.calls.assert_called("replay", times=1)
        assert not mock_backend.weights
        with pytest.raises(NotInitializedError, match="async with"):
            await encoder.embed(["a"])

    async def test_a_failed_entry_frees_everything(self, mock_backend, tmp_path):
        encoder = Encoder(mock_backend, EVERY_MODULE.write(tmp_path))
        mock_backend.script.fail("attention", "kernel_error", nth=4)
        with no_leaks(mock_backend), pytest.raises(KernelError):
            async with encoder:
                pass
        assert not mock_backend.weights
        async with encoder:
            assert (await encoder.embed(["a"])).shape == (1, 4)

    async def test_a_cancelled_entry_frees_everything(self, mock_backend, tmp_path):
        async def enter():
            async with Encoder(mock_backend, EVERY_MODULE.write(tmp_path)):
                pytest.fail("it was cancelled while entering")

        gate = mock_backend.script.gate("attention", nth=4)
        with no_leaks(mock_backend):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(enter)
                await gate.reached()
                tasks.cancel_scope.cancel()
        assert not mock_backend.weights

    async def test_leaving_fails_a_call_that_is_under_way(self, mock_backend, bert):
        async def embed():
            with pytest.raises(JobCancelledError):
                await encoder.embed(["a", "b"])

        with no_leaks(mock_backend):
            async with (
                anyio.create_task_group() as tasks,
                Encoder(mock_backend, bert, warm=False) as encoder,
            ):
                gate = mock_backend.script.gate("attention")
                tasks.start_soon(embed)
                await gate.reached()

    async def test_two_encoders_share_a_backend(self, encoder, tmp_path):
        before = await encoder.embed(["a", "b"])
        async with Encoder(
            encoder.backend, write_checkpoint(tmp_path, "bert", seed=1), warm=False
        ) as other:
            assert not np.allclose(await other.embed(["a", "b"]), before, atol=0.1)
        assert (await encoder.embed(["a", "b"]) == before).all()

    async def test_a_backend_needs_no_graphs(self, encoder, bert):
        backend = MockBackend(capabilities={"supports_graphs": False})
        async with backend, Encoder(backend, bert) as plain:
            for _ in range(2):
                np.testing.assert_allclose(
                    await plain.embed(["a"]), await encoder.embed(["a"]), atol=1e-5
                )


@on_one_loop
class TestDescription:
    async def test_an_embedding_model(self, encoder, bert):
        assert (encoder.name, encoder.dimensions, encoder.max_length) == (str(bert), 64, 32)
        assert (encoder.can_embed, encoder.can_score, encoder.labels) == (True, False, ())

    async def test_a_cross_encoder(self, mock_backend, tmp_path):
        case = classifier(id2label={"1": "yes", "0": "no"}, files=NEW_CROSS_ENCODER)
        async with Encoder(mock_backend, case.write(tmp_path), warm=False) as encoder:
            assert (encoder.labels, encoder.activation) == (("no", "yes"), "tanh")
            assert (encoder.can_embed, encoder.can_score, encoder.dimensions) == (False, True, None)
            with pytest.raises(UnsupportedError, match="cannot embed"):
                await encoder.embed(["a"])

    @pytest.mark.parametrize("family", ["roberta", "mpnet"])
    async def test_positions_kept_for_padding_do_not_count(self, mock_backend, tmp_path, family):
        write_checkpoint(tmp_path, family, max_position_embeddings=34)
        async with Encoder(mock_backend, tmp_path) as encoder:
            assert encoder.max_length == 32
            assert np.isfinite(await encoder.embed(["x" * 30])).all()

    async def test_entering_without_warming_runs_nothing(self, mock_backend, bert):
        async with Encoder(mock_backend, bert, warm=False):
            mock_backend.calls.assert_not_called("linear")

    async def test_a_language_model_is_refused(self, mock_backend, tmp_path):
        with pytest.raises(ModelError, match=r"llama.*Load it with LanguageModel"):
            async with Encoder(mock_backend, write_checkpoint(tmp_path)):
                pass

    async def test_it_runs_within_its_requirements(self, tmp_path):
        needs = await requirements(write_checkpoint(tmp_path, "mpnet"), quantize="q8_0")
        assert needs.quant_types == {QuantType.Q8_0}
        backend = MockBackend(memory_limit=needs.memory)
        async with backend, Encoder(backend, tmp_path, quantize="q8_0") as encoder:
            assert len(await encoder.embed(["x" * 250] * 8)) == 8


@on_one_loop
@pytest.mark.parametrize("family", ["bert", "mpnet"])
@pytest.mark.parametrize(
    "options", [{"quantize": "q8_0"}, {"dtype": "float16"}, {"dtype": "bfloat16"}], ids=str
)
async def test_smaller_weights_give_nearly_the_same(mock_backend, tmp_path, family, options):
    write_checkpoint(tmp_path, family, architectures=["ForSequenceClassification"])
    texts, results, memory = ["one text", "and another"], [], []
    for asked in {}, options:
        async with Encoder(mock_backend, tmp_path, warm=False, **asked) as encoder:
            results.append(np.hstack([await encoder.embed(texts), await encoder.score(texts)]))
            memory.append(sum(weight.nbytes for weight in mock_backend.weights.values()))
    assert np.linalg.norm(results[1] - results[0]) < 0.05 * np.linalg.norm(results[0])
    assert memory[1] < 0.6 * memory[0]


@on_one_loop
class TestOnTheCpu:
    @pytest.mark.parametrize(
        "family", ["bert", pytest.param("mpnet", marks=pytest.mark.integration)]
    )
    async def test_a_text_has_the_same_bits_in_any_batch(self, host_backend, tmp_path, family):
        texts = ["", "ab", "cd", "a longer text", "x" * 70, "y" * 70, "z" * 200]
        write_checkpoint(tmp_path, family)
        async with Encoder(host_backend, tmp_path, warm=False) as encoder:
            expected = await encoder.embed(texts)
        async with treadle.registry.create("cpu") as cpu, Encoder(cpu, tmp_path) as encoder:
            together = await encoder.embed(texts)
            np.testing.assert_allclose(together, expected, atol=1e-4)
            assert (await encoder.embed(texts * 5) == np.tile(together, (5, 1))).all()
            for text, vector in list(zip(texts, together, strict=True)) * 2:  # Then as a graph.
                assert (await encoder.embed([text]) == vector).all()

    @pytest.mark.parametrize(("family", "quantize"), [("bert", "q8_0"), ("mpnet", None)])
    async def test_nothing_compiles_after_entering(self, tmp_path, monkeypatch, family, quantize):
        kernels = set()
        monkeypatch.setattr(plan, "address_of", lambda *variant: kernels.add(variant) or 0)
        monkeypatch.setattr(executable.Executable, "run", lambda *_: None)
        write_checkpoint(tmp_path, family, architectures=["ForSequenceClassification"])
        random = np.random.default_rng(0)
        calls = [[length] for length in (1, 2, 5, 9, 13, 17, 20, 33, 100, 200)] * 2
        calls += [[7] * count for count in (2, 3, 5, 9, 17, 150)]
        calls += [random.integers(1, longest, 12) for longest in (4, 30, 250)]
        cpu = treadle.registry.create("cpu")
        async with cpu, Encoder(cpu, tmp_path, quantize=quantize) as encoder:
            at_entry = set(kernels)
            for lengths in calls:
                for run in encoder.embed, encoder.score:
                    await run([[5] * length for length in lengths])
        assert at_entry
        assert kernels == at_entry
