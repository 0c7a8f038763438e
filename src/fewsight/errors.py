"""Exceptions that the command line reports without a traceback."""


class FewsightError(Exception):
    """Invalid input or a condition that the user can fix. The message gives cause and remedy."""


class AmbiguousInputError(FewsightError):
    """The input has two plausible interpretations.

    Attributes:
        literal_options: The data options that accept the input literally.
    """

    def __init__(self, message: str, **literal_options: object) -> None:
        super().__init__(message)
        self.literal_options = literal_options
