"""Exceptions whose message is addressed to the user."""


class InputError(ValueError):
    """Report invalid input or settings. The message names the parameter, its value and any remedy."""


class NonFiniteError(InputError):
    """Report that the model computed an infinity or a NaN in `location`, such as "the logits", at `dtype`."""

    def __init__(self, location: str, dtype: object) -> None:
        dtype_name = str(dtype).removeprefix("torch.")
        hint = " Use dtype bfloat16 or float32." if dtype_name == "float16" else ""
        super().__init__(
            f"A value in {location} is not finite: an overflow in {dtype_name}, "
            f"or a hook or weight that contains an infinity or a NaN.{hint}"
        )
