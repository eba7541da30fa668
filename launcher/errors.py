"""Errors that reach the user as one message, with no traceback."""


class LaunchError(Exception):
    """Something outside the user's settings went wrong."""

    status = 1


class ConfigError(LaunchError):
    """The settings, the arguments or a file that they name are wrong."""

    status = 2
