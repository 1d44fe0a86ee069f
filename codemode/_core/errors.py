"""The base of every exception that codemode raises to its users."""


class CodemodeError(Exception):
    """Catch it to catch them all. Most also have a standard base, such as `ValueError`."""
