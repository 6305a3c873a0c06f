"""The signatures of ops that choose among values."""

from typing import Protocol

from treadle_interfaces.tensors import TensorLike


class ChoiceOps(Protocol):
    def argmax(self, x: TensorLike, axis: int | None = -1, keepdims: bool = False) -> TensorLike:
        """The int64 index of the largest value."""

    def top_k(self, x: TensorLike, k: int) -> tuple[TensorLike, TensorLike]:
        """The `k` largest values of the last axis, largest first, and their int64 indices."""

    def sample(
        self,
        logits: TensorLike,
        seeds: TensorLike | int,
        positions: TensorLike | int,
        temperature: TensorLike | float = 1.0,
        top_k: TensorLike | int = 0,
        top_p: TensorLike | float = 1.0,
        repetition_penalty: TensorLike | float = 1.0,
        history: TensorLike | None = None,
        min_p: TensorLike | float = 0.0,
        frequency_penalty: TensorLike | float = 0.0,
        presence_penalty: TensorLike | float = 0.0,
        allowed: TensorLike | None = None,
    ) -> TensorLike:
        """Draw one int64 token from each row of `[rows, vocabulary]`.

        Each setting is a scalar or one value per row, and a draw depends only on the row, its seed
        and its position. In order:

        - `repetition_penalty` divides the positive logits, and multiplies the others, of the ids
          in `history` (`[rows, n]`, padded with -1).
        - Each of those ids loses `presence_penalty`, and `frequency_penalty` each time it comes.
        - `allowed` is `[rows, ceil(vocabulary / 32)]` of int32 or uint32. Token 32j + i stays only
          if bit i of word j is set. A row that allows no token is an error.
        - `temperature` divides, and 0 means argmax.
        - `top_k` keeps the k best, and 0 keeps all.
        - `top_p` keeps the fewest best whose share of what is left reaches p.
        - `min_p` keeps those that are at least `min_p` times as likely as the best.

        A row whose largest allowed logit is not finite gives the first token that has it.
        """
