"""What a backend must offer to run a model, from the model's headers alone."""

from collections.abc import Collection
from os import PathLike

from treadle import BackendRequirements, DataType, DTypeLike, QuantLike, QuantType
from treadle.core.extras import names_onnx, require_extra
from treadle.models.checkpoint import Checkpoint, read_checkpoint
from treadle.models.decoder import Decoder
from treadle.models.encoding.passes import PASS_TOKENS
from treadle.models.encoding.pipeline import Pipeline, is_encoder
from treadle.models.generation.capacity import USUAL_LENGTH, cache_dtype, check_context, page_nbytes
from treadle.models.generation.defaults import read_defaults
from treadle.models.generation.pages import pages_for
from treadle.models.generation.scheduler import PROMPT_CHUNK
from treadle.models.source import Source, locate
from treadle.models.threads import in_thread

_WORKING_ROWS = 32
"""About how many float32 rows of the model's width a step needs for each of its tokens."""


async def requirements(
    source: Source | str | PathLike[str],
    *,
    quantize: QuantLike | None = None,
    dtype: DTypeLike | None = None,
    context: int | None = None,
) -> BackendRequirements:
    """For `registry.select` and the scheduler. It reads no weights, and refuses what loading would.

    `memory` is an estimate: the weights, a step, and the cache of one sequence of `context` tokens.
    Without `context`, that is 2,048 or the model's own if shorter. An encoder has no cache, and so
    no use for `context`. For an ONNX file it is the weights alone, since inputs decide the rest.
    """

    def read() -> BackendRequirements:
        if not isinstance(source, Source) and names_onnx(source):
            return _for_onnx(source, quantize, dtype)
        found = locate(source)
        if is_encoder(found):
            return _for_encoder(Pipeline(found, quantize, dtype))
        return _for_decoder(
            read_checkpoint(found, Decoder, quantize=quantize, dtype=dtype), context
        )

    return await in_thread(read)


def _for_decoder(checkpoint: Checkpoint[Decoder], context: int | None) -> BackendRequirements:
    decoder = checkpoint.network
    check_context(context, decoder)
    read_defaults(checkpoint.source)
    tokens = context or min(decoder.sizes.context, USUAL_LENGTH)
    # The CPU's cache is never the smaller one, and a GPU's has a type that the weights have.
    cached_as = cache_dtype(checkpoint)
    cache = pages_for(tokens) * page_nbytes(decoder, cached_as)
    step = min(tokens, PROMPT_CHUNK) * decoder.sizes.width * _WORKING_ROWS * 4
    types = [cached_as, *(tensor.loads_as for tensor in checkpoint.weights.tensors.values())]
    return _needing(types, checkpoint.weights.memory + cache + step, ["paged_attention"])


def _for_encoder(pipeline: Pipeline) -> BackendRequirements:
    weights = [checkpoint.weights for checkpoint in pipeline.checkpoints]
    step = (PASS_TOKENS + pipeline.max_length) * pipeline.network.width * _WORKING_ROWS * 4
    types = [tensor.loads_as for each in weights for tensor in each.tensors.values()]
    return _needing([DataType.FLOAT32, *types], sum(each.memory for each in weights) + step)


def _needing(
    types: Collection[object], memory: int, features: Collection[str] = ()
) -> BackendRequirements:
    return BackendRequirements(
        dtypes=[each for each in set(types) if isinstance(each, DataType)],
        quant_types=[each for each in set(types) if isinstance(each, QuantType)],
        features=features,
        memory=memory,
    )


def _for_onnx(
    source: str | PathLike[str], quantize: QuantLike | None, dtype: DTypeLike | None
) -> BackendRequirements:
    require_extra("onnx", "an ONNX model")
    from treadle.models.onnx.summary import summarize

    model = summarize(source, quantize, dtype)
    types = {weight.loads_as for weight in model.weights}
    return BackendRequirements(
        dtypes=sorted(model.dtypes),
        quant_types=[each for each in types if isinstance(each, QuantType)],
        memory=model.memory,
    )
