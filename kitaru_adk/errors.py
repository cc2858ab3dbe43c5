"""The error tree."""


class KitaruError(Exception):
    """The base of every error that this library raises."""


class KitaruUsageError(KitaruError, ValueError):
    """An argument or a value cannot be accepted."""


class KitaruWaitValidationError(KitaruUsageError):
    """An answer does not fit its wait's schema."""


class KitaruContextError(KitaruError, RuntimeError):
    """A function was called where it cannot work, such as `wait()` outside a flow body."""


class KitaruStateError(KitaruError, RuntimeError):
    """An execution, a wait or a session is not in the state that the operation needs."""


class KitaruTimeoutError(KitaruStateError, TimeoutError):
    """A call, a wait or `FlowHandle.wait` ran out of time."""


class KitaruExecutionError(KitaruError, RuntimeError):
    """An execution failed or was cancelled."""

    def __init__(self, message: str, *, exec_id: str | None = None) -> None:
        super().__init__(message)
        self.exec_id = exec_id


class KitaruDivergenceError(KitaruExecutionError):
    """The code no longer does what the execution's history says that it did."""


class KitaruBackendError(KitaruError, RuntimeError):
    """The store cannot be read or written."""
