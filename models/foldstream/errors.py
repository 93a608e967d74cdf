"""Errors that a user can act on. The command line prints them without a traceback."""


class FoldstreamError(Exception):
    """Names the file, column or setting, what was found, and what to do."""


class BadEvent(FoldstreamError, ValueError):
    """One record cannot be scored. Its batch mates are not affected."""


class NoText(BadEvent):
    """Every text field of a record is missing or blank."""
