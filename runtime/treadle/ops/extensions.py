"""The optional arguments of ops, which an engine need not implement.

An extension is named `op.argument`. An argument that is one stays out of `Call.args` while it has
its default, so a kernel needs no parameter for it. A call that uses one reaches only an engine that
lists it in `Engine.extensions`. For any other, it is composed or refused by name.
"""

EXTENSIONS = frozenset(
    {
        "argmax.keepdims",
        "attention.softcap",
        "attention.value_dim",  # No argument: values of another width than the keys.
        "attention.window",
        "factory.arange",  # For any other engine, the values are uploaded.
        "kv_cache.value_dim",  # Also covers `write_kv` and `paged_attention` on such a cache.
        "linear.experts",
        "max.axes",  # No argument: a tuple as `axis`. So too for `mean` and `sum`.
        "mean.axes",
        "paged_attention.softcap",
        "paged_attention.window",
        "rope.rotary_dim",
        "sample.allowed",
        "sample.frequency_penalty",
        "sample.min_p",
        "sample.presence_penalty",
        "sum.axes",
    }
)

COMPOSED_EXTENSIONS = frozenset(
    {
        "attention.softcap",
        "attention.value_dim",
        "attention.window",
        "argmax.keepdims",
        "max.axes",
        "mean.axes",
        "sum.axes",
    }
)
"""Those that work on any engine, because the op's composition knows them."""
