"""`LanguageModel` as its users meet it, on the mock."""

import dataclasses
import json
import threading
from contextlib import AsyncExitStack

import anyio
import numpy as np
import pytest

import treadle
from treadle.models import LanguageModel, ModelError, Tokenizer, requirements
from treadle.models.generation.options import GenerationOptions, Options
from treadle.models.text.gguf import read_gguf
from treadle.serving import OverloadedError
from treadle_testkit import MockBackend, no_leaks, script_reply, write_checkpoint

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "Hello"}]
END = 2

on_either_loop = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), max_position_embeddings=1024)


@pytest.fixture
async def llm(mock_backend, folder):
    async with LanguageModel(mock_backend, folder, warm=False, progress=False) as model:
        yield model


def words(count, seed=0):
    return np.random.default_rng(seed).integers(4, 260, count).tolist()


async def logits_of_reply(llm, prompt, reply):
    return (await llm.logits(prompt + reply.tokens[:-1]))[len(prompt) - 1 :].astype(np.float64)


@pytest.mark.parametrize("graphs", [True, False])
async def test_a_greedy_reply_follows_the_logits(folder, graphs):
    backend, prompt = MockBackend(capabilities={"supports_graphs": graphs}), words(530)
    async with backend, LanguageModel(backend, folder, progress=False) as llm:
        reply = await llm.generate(prompt, max_tokens=12, ignore_eos=True)
        assert reply.tokens == (await logits_of_reply(llm, prompt, reply)).argmax(1).tolist()
        assert (reply.finish_reason, reply.usage, reply.logprobs) == ("length", (530, 0, 12), None)
        assert bool(backend.calls.count("replay")) == graphs


@pytest.mark.parametrize("most", [1, 5])
async def test_steps_fit_the_backends_limits(llm, folder, most):
    async def replies(model):
        found = {}

        async def ask(at):
            found[at] = (await model.generate(words(3, at) * 7, max_tokens=6)).tokens

        async with anyio.create_task_group() as tasks:
            for at in range(6):
                tasks.start_soon(ask, at)
        return found

    limited = MockBackend(capabilities={"max_batch_size": most, "max_sequence_length": 70})
    async with limited, LanguageModel(limited, folder, progress=False) as small:
        assert (small.slots, small.context) == (most, 64)
        assert await replies(small) == await replies(llm)
        script_reply(limited, small, "abc" * 9)
        assert (await small.generate("abc" * 9)).text == "abc" * 9
        assert bool(small.status().guessed_tokens) == (most > 1)
        assert limited.status().last_error is None  # No step failed, to be tried again in halves.
        with pytest.raises(treadle.InvalidArgumentError, match="max_sequence_length allows"):
            await LanguageModel(limited, folder, context=65, progress=False).__aenter__()


@pytest.mark.parametrize(("quantize", "fast_type"), [("int8", "bfloat16"), (None, "float32")])
async def test_only_a_quantized_model_attends_in_bfloat16_and_only_where_that_is_fast(
    folder, quantize, fast_type
):
    async def logits(is_fast, attention_type):
        backend = MockBackend("cpu", capabilities={"extra": {"fast_bfloat16": is_fast}})
        async with backend, LanguageModel(backend, folder, quantize=quantize, warm=False) as model:
            result = await model.logits(words(20))
        for op, dtype in ("paged_attention", attention_type), ("linear", "float32"):
            assert {call.dtypes[0] for call in backend.calls.find(op)} == {dtype}
        return result

    fast, usual = await logits(True, fast_type), await logits(False, "float32")
    assert np.linalg.norm(fast - usual) < 0.03 * np.linalg.norm(usual)


async def test_a_prompt_is_text_ids_or_messages(llm):
    ids = llm.tokenizer.encode("<|turn|>user\nHello</s><|turn|>assistant\n")
    prompts = HELLO, "<|turn|>user\nHello</s><|turn|>assistant\n", ids, np.array(ids)
    replies = [await llm.generate(prompt, max_tokens=4) for prompt in prompts]
    assert all(reply.tokens == replies[0].tokens for reply in replies)
    assert [reply.usage.cached_tokens for reply in replies] == [0, 16, 16, 16]


@on_either_loop
async def test_the_pieces_add_up_to_the_scripted_reply(mock_backend, llm):
    text = "Grüße, Grüße, Grüße aus Köln 🙂"
    script_reply(mock_backend, llm, text)
    async with llm.stream(HELLO) as stream:
        with pytest.raises(treadle.NotInitializedError, match="not finished"):
            _ = stream.reply
        pieces = [piece async for piece in stream]
    assert "".join(piece.text for piece in pieces) == stream.reply.text == text
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]
    assert stream.reply.tokens == [*llm.tokenizer.encode(text), END]
    assert len(pieces) < len(stream.reply.tokens), "guesses give several tokens in a step"
    assert llm.status().generated_tokens == len(text.encode()) + 1


@pytest.mark.parametrize(
    ("options", "text", "tokens", "reason"),
    [
        ({"stop": "fg"}, "abcde", 7, "stop"),
        ({"stop": ["x", "d"]}, "abc", 4, "stop"),
        ({"stop": "fg", "max_tokens": 6}, "abcdef", 6, "length"),
        ({"max_tokens": 9}, "abcdefgh", 9, "stop"),
        ({"max_tokens": 11, "ignore_eos": True}, "abcdefgh", 11, "length"),
    ],
)
async def test_a_reply_ends_where_it_should_even_among_guesses(
    mock_backend, llm, options, text, tokens, reason
):
    script_reply(mock_backend, llm, "abcdefgh")
    reply = await llm.generate("0123456789abcdefgh 0123456789", **options)
    assert (reply.text, reply.usage.completion_tokens, reply.finish_reason) == (
        text,
        tokens,
        reason,
    )
    assert llm.status().accepted_tokens > 0


async def test_a_reply_may_fill_the_context(mock_backend, folder):
    async with LanguageModel(mock_backend, folder, pages=2, progress=False) as llm:
        reply = await llm.generate(words(28), ignore_eos=True)
        assert (llm.context, len(reply.tokens), reply.finish_reason) == (32, 4, "length")


async def test_logprobs_are_those_of_the_plain_logits(llm):
    prompt, options = words(9), {"temperature": 2, "seed": 1, "repetition_penalty": 3}
    reply = await llm.generate(prompt, max_tokens=5, logprobs=3, **options)
    logits = await logits_of_reply(llm, prompt, reply)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    for token, row, entry in zip(reply.tokens, expected, reply.logprobs, strict=True):
        assert (entry.token, entry.logprob) == (token, pytest.approx(row[token], abs=1e-4))
        assert entry.top == [(at, pytest.approx(row[at], abs=1e-4)) for at in np.argsort(-row)[:3]]
    assert (await llm.generate(prompt, max_tokens=1, logprobs=0)).logprobs[0].top == []


@pytest.mark.parametrize(
    ("repetition", "frequency", "presence"),
    [(1.8, 0, 0), (1, -0.3, 0), (1, 0, 2), (1.3, -0.4, 0.5)],
)
async def test_only_the_repetition_penalty_covers_the_prompt(llm, repetition, frequency, presence):
    prompt = words(200)
    reply = await llm.generate(
        prompt,
        max_tokens=40,
        ignore_eos=True,
        repetition_penalty=repetition,
        frequency_penalty=frequency,
        presence_penalty=presence,
    )
    logits = await logits_of_reply(llm, prompt, reply)
    assert reply.tokens != logits.argmax(1).tolist(), "the penalty must matter"
    for at, row in enumerate(logits):
        for token in set(prompt + reply.tokens[:at]):
            row[token] *= 1 / repetition if row[token] > 0 else repetition
        counts = np.bincount(reply.tokens[:at], minlength=len(row))
        assert reply.tokens[at] == (row - counts * frequency - (counts > 0) * presence).argmax()


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
async def test_each_filter_can_narrow_a_draw_to_the_best_token(llm, narrowing):
    greedy, hot, narrow = [
        (await llm.generate("a", max_tokens=6, **options)).tokens
        for options in ({}, {"temperature": 5, "seed": 0}, {"temperature": 5, **narrowing})
    ]
    assert hot != greedy == narrow


async def test_only_a_seed_makes_sampled_replies_alike(llm):
    a, b, c, d, e = [
        (await llm.generate("a", max_tokens=8, ignore_eos=True, temperature=5, seed=seed)).tokens
        for seed in (2**64 - 1, -1, 2, None, None)
    ]
    assert a == b != c != d != e


async def test_ids_that_the_tokenizer_lacks_are_never_drawn(mock_backend, tmp_path):
    write_checkpoint(tmp_path, vocab_size=2000)
    async with LanguageModel(mock_backend, tmp_path, progress=False) as llm:
        for options in {}, {"repetition_penalty": 2, "temperature": 1}, {"schema": {}}:
            assert max((await llm.generate([1999], max_tokens=8, **options)).tokens) < 260
        assert (await llm.logits([1999])).shape == (1, 2000)


async def test_gaps_in_the_vocabulary_are_never_drawn(mock_backend, tmp_path):
    file = write_checkpoint(tmp_path) / "tokenizer.json"
    content = json.loads(file.read_bytes())
    vocabulary = content["model"]["vocab"]
    content["model"]["vocab"] = {token: at for token, at in vocabulary.items() if not 20 < at < 250}
    file.write_text(json.dumps(content))
    async with LanguageModel(mock_backend, tmp_path, progress=False) as llm:
        reply = await llm.generate([5], max_tokens=20, temperature=9, seed=0, ignore_eos=True)
    assert not [token for token in reply.tokens if 20 < token < 250]


def test_the_padding_of_a_gguf_vocabulary_counts_as_unused():
    fields = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": ["a", "b", "ab", "<|im_end|>", "[PAD4]", "[PAD5]"],
        "token_type": [1, 1, 1, 3, 5, 5],
        "merges": ["a b"],
    }
    vocabulary = read_gguf({f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    assert Tokenizer(vocabulary).unused_ids == {4, 5}


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (words(1024), {}, "1024 tokens and a reply of at least 1 do not fit the context of 1024"),
        (words(1000), {"max_tokens": 25}, "1000 tokens and a reply of 25 do not fit"),
        ("", {}, "the prompt is empty"),
        ([1, 260], {}, "token id 260, but ids run from 0 to 259"),
        ([-1], {}, "token id -1"),
        (["a", "b"], {}, "a prompt is text, a list of token ids, or"),
        (b"ab", {}, "a prompt is text"),
        (HELLO[0], {}, "a prompt is text"),
        ("a", {"max_token": 1}, "Did you mean max_tokens"),
        ("a", {"max_tokens": 0}, "max_tokens must be an integer, 1 or more, got 0"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"top_p": 1.5}, "top_p must be a number from 0 to 1"),
        ("a", {"top_k": 1.5}, "top_k must be an integer"),
        ("a", {"logprobs": True}, "logprobs must be an integer from 0 to 20"),
        ("a", {"stop": [""]}, "stop must be"),
        ("a", {"schema": {"const": {1}}}, "schema must be plain JSON"),
        ("a", {"schema": {"type": "strnig"}}, "strnig"),
        ("a", {"schema": {"$ref": "#"}}, "no value fits it.*back to itself"),
        ("a", {"schema": {"anyOf": [{"$ref": "#"}]}}, "no value fits it"),
        ("a", {"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ("a", {"schema": {"not": {"const": 1}, "x-guidance": {"lenient": True}}}, "not"),
        ("a", {"schema": {"const": "a" * 200_000}}, "the limit is 200,000"),
        ("a", {"schema": {}, "ignore_eos": True}, "leave out ignore_eos"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
async def test_a_bad_request_is_refused_by_name(llm, prompt, options, message):
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        await llm.generate(prompt, **options)
    assert llm.status().prompt_tokens == 0


def test_the_typed_keywords_are_the_options():
    assert GenerationOptions.__annotations__.keys() == {
        field.name for field in dataclasses.fields(Options)
    }


async def test_a_reply_fits_its_schema(llm):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Köln", "<s>"]}, "n": {"enum": [1, 20]}},
        "required": ["city", "n"],
        "additionalProperties": False,
    }
    async with AsyncExitStack() as stack:
        streams = [llm.stream(HELLO, schema=schema, temperature=3, seed=n) for n in range(8)]
        started = [await stack.enter_async_context(stream) for stream in streams]
        replies = [await each.finished() for each in started]
    assert {reply.finish_reason for reply in replies} == {"stop"}
    values = [json.loads(reply.text) for reply in replies]
    assert {tuple(value) for value in values} == {("city", "n")}
    assert {value["city"] for value in values} == {"Köln", "<s>"}
    assert {value["n"] for value in values} <= {1, 20}


async def test_a_full_queue_refuses_at_once(mock_backend, folder):
    async with LanguageModel(mock_backend, folder, slots=1, max_queued=1, progress=False) as llm:
        with mock_backend.script.gate("sample"):
            async with llm.stream("a"), llm.stream("b"):
                with pytest.raises(OverloadedError):
                    await llm.generate("c")
                assert llm.status()[:2] == (1, 1)
        assert llm.status()[:2] == (0, 0)


@on_either_loop
async def test_leaving_a_stream_frees_its_pages_and_stops_its_step(mock_backend, llm):
    gate = mock_backend.script.gate("paged_attention", nth=1)
    async with llm.stream(words(100)) as pieces:
        await gate.reached()
        assert llm.status().free_pages == llm.status().pages - 7
    assert llm.status().free_pages == llm.status().pages
    with pytest.raises(treadle.JobCancelledError, match="left before"):
        await anext(pieces)
    with anyio.fail_after(20):  # The gate is never released.
        assert (await llm.generate(words(100), max_tokens=1)).usage.cached_tokens == 0


@on_either_loop
async def test_a_request_that_is_cancelled_in_a_step_does_not_disturb_the_others(mock_backend, llm):
    options = {"max_tokens": 30, "ignore_eos": True, "speculate": False}
    alone = await llm.generate(words(5), **options)
    async with llm.stream(words(5), **options) as staying:
        async with llm.stream(words(40, 1), ignore_eos=True) as leaving:
            await anext(leaving)
            gate = mock_backend.script.gate("write_kv")
            await gate.reached()
        async with llm.stream(words(40, 2), max_tokens=2):
            gate.release()
            assert (await staying.finished()).tokens == alone.tokens


@on_either_loop
async def test_a_request_that_breaks_a_step_fails_alone(mock_backend, llm):
    options = {"max_tokens": 30, "ignore_eos": True}
    alone = await llm.generate(words(5), **options)
    with mock_backend.script.gate("sample") as gate:
        mock_backend.script.fail("top_k")  # Only log probabilities need it.
        async with llm.stream(words(5), **options) as good, llm.stream("b", logprobs=1) as bad:
            gate.release()
            with pytest.raises(treadle.KernelError):
                await bad.finished()
            assert (await good.finished()).tokens == alone.tokens
    assert llm.status().free_pages == llm.status().pages


@on_either_loop
async def test_leaving_the_model_ends_its_requests_and_frees_everything(mock_backend, folder):
    llm, entered, errors = LanguageModel(mock_backend, folder, progress=False), anyio.Event(), []

    async def client():
        async with llm.stream("a", ignore_eos=True) as pieces:
            await anext(pieces), await anext(pieces)
            entered.set()
            errors.append(await ending(pieces))

    async def ending(pieces):
        with pytest.raises(treadle.JobCancelledError) as caught:
            await pieces.finished()
        return str(caught.value)

    with no_leaks(mock_backend):
        async with anyio.create_task_group() as tasks, llm:
            await llm.logits([1, 2])
            tasks.start_soon(client)
            await entered.wait()
    assert errors == ["generate: the model was unloaded"]
    assert not list(mock_backend.weights)
    with pytest.raises(treadle.NotInitializedError, match="async with"):
        await llm.generate("a")


@on_either_loop
async def test_a_failed_entry_frees_everything(folder):
    async with MockBackend(memory_limit="8MiB") as backend:
        with no_leaks(backend), pytest.raises(treadle.OutOfMemoryError):
            async with LanguageModel(backend, folder, pages=1500, progress=False):
                pass


async def test_a_model_with_no_tokenizer_leaves_nothing_loaded(mock_backend, tmp_path):
    (write_checkpoint(tmp_path) / "tokenizer.json").unlink()
    with no_leaks(mock_backend), pytest.raises(ModelError, match="tokenizer"):
        async with LanguageModel(mock_backend, tmp_path, progress=False):
            pass


@pytest.mark.parametrize("op", ["upload", "synchronize"])
@on_either_loop
async def test_a_cancelled_entry_frees_everything(mock_backend, folder, op):
    async def enter():
        async with LanguageModel(mock_backend, folder, progress=False):
            pytest.fail("the gate should have held it")

    with no_leaks(mock_backend), mock_backend.script.gate(op, nth=3) as gate:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(enter)
            await gate.reached()
            tasks.cancel_scope.cancel()


@on_either_loop
async def test_another_job_waits_for_no_more_than_a_step(mock_backend, llm):
    async def count_steps():
        counts.append(await mock_backend.run(lambda: llm.status().steps))

    counts, gate = [], mock_backend.script.gate("sample", nth=5)
    async with llm.stream("a", ignore_eos=True), anyio.create_task_group() as tasks:
        await gate.reached()
        tasks.start_soon(count_steps)
        await anyio.wait_all_tasks_blocked()
        gate.release()
    assert counts in ([5], [6]), "the sixth may have been planned, and be waiting its turn"


@on_either_loop
async def test_pieces_do_not_wait_for_a_later_step(mock_backend, llm):
    with mock_backend.script.gate("sample", nth=5), anyio.fail_after(20):
        async with llm.stream("a", ignore_eos=True, speculate=False) as pieces:
            assert [len((await anext(pieces)).tokens) for _ in range(4)] == [1] * 4


async def test_a_step_that_fails_in_mid_reply_is_tried_again_in_halves(mock_backend, llm):
    options = {"max_tokens": 30, "ignore_eos": True, "speculate": False}
    alone = await llm.generate(words(5), **options)
    gate = mock_backend.script.gate("sample")
    mock_backend.script.fail("sample", nth=9)
    async with llm.stream(words(5), **options) as one, llm.stream(words(5), **options) as other:
        gate.release()
        assert (await one.finished()).tokens == (await other.finished()).tokens == alone.tokens
    assert "scripted" in mock_backend.status().last_error


async def test_the_context_shrinks_to_leave_room_for_other_models(tmp_path):
    write_checkpoint(tmp_path, max_position_embeddings=1_000_000)
    async with MockBackend(memory_limit="32MiB") as backend, AsyncExitStack() as stack:
        for _ in range(3):
            llm = await stack.enter_async_context(LanguageModel(backend, tmp_path, progress=False))
            assert 4096 < llm.context == 16 * llm.status().pages < 32768
            await llm.generate("a", max_tokens=2)
        assert backend.calls.last("paged_attention").shapes[2] == (1, 32), "a narrow block table"


async def test_sizes_that_cannot_be_honoured_are_refused(mock_backend, folder):
    with pytest.raises(treadle.InvalidArgumentError, match="slots must be"):
        LanguageModel(mock_backend, folder, slots=0)
    with pytest.raises(treadle.InvalidArgumentError, match="needs 7 pages, but pages is 2"):
        LanguageModel(mock_backend, folder, context=100, pages=2)
    with pytest.raises(treadle.InvalidArgumentError, match="at most 1024 tokens"):
        async with LanguageModel(mock_backend, folder, context=1025):
            pass


@pytest.mark.parametrize(
    ("options", "cached_as"),
    [({}, "float32"), ({"quantize": "q8_0"}, "float16"), ({"dtype": "bfloat16"}, "bfloat16")],
)
async def test_a_backend_that_meets_the_requirements_runs_the_model(folder, options, cached_as):
    needs = await requirements(folder, context=600, **options)
    assert (
        needs.quant_types == {treadle.QuantType.parse(options["quantize"])}
        if ("quantize" in options)
        else not needs.quant_types
    )
    assert MockBackend(memory_limit=needs.memory - 1).capabilities().unmet(needs)
    # A GPU that has bfloat16 would run a quantized model in it, but none needs to have it.
    dtypes = set(treadle.DataType) - {treadle.DataType.BFLOAT16} | needs.dtypes
    backend = MockBackend(memory_limit=needs.memory, capabilities={"supported_dtypes": dtypes})
    async with backend, LanguageModel(backend, folder, context=600, **options) as llm:
        await llm.generate(words(598), max_tokens=2)
        assert backend.calls.last("write_kv").dtypes[0] == treadle.DataType.parse(cached_as)
        assert treadle.DataType.parse(cached_as) in needs.dtypes


async def test_templates_and_tokenizing_stay_off_the_loop(llm, monkeypatch):
    threads, encode = [], Tokenizer.encode_chat

    def noting(*args, **keywords):
        threads.append(threading.current_thread())
        return encode(*args, **keywords)

    monkeypatch.setattr(Tokenizer, "encode_chat", noting)
    await llm.generate(HELLO, max_tokens=1)
    assert threads
    assert threading.current_thread() not in threads


async def test_an_error_that_is_kept_does_not_keep_the_model(mock_backend, folder):
    async with LanguageModel(mock_backend, folder) as llm:
        script_reply(mock_backend, llm, [10**6])
        with pytest.raises(treadle.OutOfRangeError) as kept:
            await llm.generate("Hi", max_tokens=4)
    assert kept.value.__traceback__
    assert mock_backend.memory.info().used == 0
