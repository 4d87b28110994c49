"""The errors that commands print without a traceback."""


class InputError(ValueError):
    """A config, file, folder or argument cannot be used. The message names the cause and remedy."""


class RunError(RuntimeError):
    """Training cannot go on, as with a full disk. The message says what is safe and what to do."""


class DivergenceError(RunError):
    """A model's loss, parameters or outputs are not finite. A trial that raises it just loses."""


def first_line(error: Exception) -> str:
    """Names an unexpected error in a report."""
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
