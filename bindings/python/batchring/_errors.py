"""The exceptions: one for each error status of the C client."""


class Error(Exception):
    """The base of all of batchring's errors."""


class SettingsError(Error, ValueError):
    """A setting is unknown or impossible, or the tokenizer will not load."""


class DataError(Error):
    """A data file is missing, unreadable or changed, or holds a bad record."""


class NetworkError(DataError):
    """A server or the network stayed out of service. Resume from the state when it is back.

    It is a `DataError` too, so catch it first to tell an outage from damaged data.
    """


class StateError(Error):
    """A saved state is damaged or belongs to another stream."""


class DaemonLost(Error):
    """The daemon cannot be started or reached, or has gone."""


class GpuError(Error):
    """A GPU was asked for and cannot be used."""


class Timeout(Error, TimeoutError):
    """`timeout_s` passed. Nothing is lost, and the loader can be asked again."""
