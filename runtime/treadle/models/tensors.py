"""How a network asks for its tensors, before any has been read."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from numpy.typing import ArrayLike

from treadle import ComputeBackend, DataType, NotInitializedError, TensorOps, Weight
from treadle.weights import Recipe


class Request(NamedTuple):
    """One weight that a network needs."""

    recipe: Recipe
    shape: tuple[int, ...]
    """Of each tensor that the recipe names, as the file has it."""
    quantizable: bool
    packable: bool

    @property
    def tensors(self) -> tuple[str, ...]:
        names = self.recipe.tensor
        return (names,) if isinstance(names, str) else names


class Home(NamedTuple):
    """Where a network's weights have been loaded."""

    backend: ComputeBackend
    prefix: str
    dtype: DataType
    """Of the activations."""


class Layout(NamedTuple):
    """How a file's tensors differ from those that transformers saves."""

    is_gguf: bool = False
    interleaves_rope: bool = False
    """The rows of q and k are permuted, so that rope's pairs are neighbours."""
    spell: Callable[[str], str] = str
    """The file's name for a tensor that it lacks."""


class Derived(NamedTuple):
    make: Callable[[], ArrayLike]
    needs: list[str]
    """The weights that `make` reads."""


@dataclass
class Manifest:
    """All that a network has said about a checkpoint's tensors."""

    available: Collection[str]
    layout: Layout = field(default_factory=Layout)
    requests: dict[str, Request] = field(default_factory=dict)
    derived: dict[str, Derived] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    """Regular expressions for the whole names of tensors that the reference never uses."""
    loaded_at: Home | None = None

    def add_request(self, name: str, request: Request) -> str:
        """Gives the weight's name. Those who ask for a tensor in the same form share one weight."""
        earlier = self.requests.get(name)
        if earlier is not None and (earlier.recipe, earlier.shape) == (
            request.recipe,
            request.shape,
        ):
            request = request._replace(
                quantizable=request.quantizable and earlier.quantizable,
                packable=request.packable and earlier.packable,
            )
        else:
            name = self._unused(name)
        self.requests[name] = request
        return name

    def add_derived(self, name: str, table: Derived) -> str:
        """Gives the weight's name, which is its own even if another table asked for the same."""
        name = self._unused(name)
        self.derived[name] = table
        return name

    def _unused(self, name: str) -> str:
        is_taken = name in self.requests or name in self.derived
        return f"{name}#{len(self.requests) + len(self.derived)}" if is_taken else name

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each tensor that the files must hold."""
        return {name: each.shape for each in self.requests.values() for name in each.tensors}

    @property
    def home(self) -> Home:
        if self.loaded_at is None:
            raise NotInitializedError("this model is not loaded. Use it inside `async with`")
        return self.loaded_at


class Parameter:
    """A weight that has been asked for. It has a `value` while its model is loaded."""

    def __init__(self, manifest: Manifest, name: str) -> None:
        self._manifest, self.name = manifest, name

    @property
    def value(self) -> Weight:
        backend, prefix, _ = self._manifest.home
        return backend.weights[prefix + self.name]


class Tensors:
    """The tensors of a checkpoint whose names start with one path, such as `model.layers.0`."""

    def __init__(self, manifest: Manifest, path: str = "") -> None:
        self._manifest, self._path = manifest, path

    def at(self, name: str) -> "Tensors":
        return Tensors(self._manifest, f"{self._path}{name}.")

    def has(self, name: str) -> bool:
        return self._path + name in self._manifest.available

    def take(
        self,
        name: str | Sequence[str],
        shape: Sequence[int],
        *,
        quantizable: bool = False,
        packable: bool = False,
        rows: range | None = None,
        transpose: bool = False,
        offset: float = 0.0,
        dtype: DataType | None = None,
    ) -> Parameter:
        """Ask for a tensor that has `shape` in the file, or for a stack of several such.

        `rows`, `transpose` and `offset` change it as it loads, as in `treadle.weights.Recipe`.
        `dtype` is for a weight that must not be rounded to the model's own type. A `packable`
        one is read by nothing but `linear`.
        """
        tensor: str | tuple[str, ...]
        if isinstance(name, str):
            tensor = stored = self._path + name
        else:
            tensor = tuple(self._path + each for each in name)
            stored = f"{tensor[0]}[stack of {len(tensor)}]"
        if rows is not None:
            stored += f"[{rows.start}:{rows.stop}]"
        recipe = Recipe(tensor, rows=rows, transpose=transpose, offset=offset, dtype=dtype)
        request = Request(recipe, tuple(shape), quantizable, packable)
        return Parameter(self._manifest, self._manifest.add_request(stored, request))

    def derive(
        self, name: str, make: Callable[[], ArrayLike], needs: Sequence[Parameter] = ()
    ) -> Parameter:
        """A table that no file holds. `make` is called once the weights it `needs` have values."""
        table = Derived(make, [each.name for each in needs])
        return Parameter(self._manifest, self._manifest.add_derived(self._path + name, table))

    def ignore(self, *patterns: str) -> None:
        """Accept leftovers that change no result. Each pattern is matched with a whole name."""
        self._manifest.ignored += patterns

    @property
    def layout(self) -> Layout:
        return self._manifest.layout

    @property
    def backend(self) -> ComputeBackend:
        return self._manifest.home.backend

    @property
    def dtype(self) -> DataType:
        return self._manifest.home.dtype


class Module:
    """A part of a network. Its constructor asks for tensors, and its methods compute."""

    fits_float16 = True
    """False for a network whose activations overflow it. That one computes in float32 instead."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    @property
    def ops(self) -> TensorOps:
        return self.tensors.backend.ops
