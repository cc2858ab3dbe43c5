"""This process's connections to Temporal. They belong to the background loop."""

from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.runtime import Runtime, TelemetryConfig

from kitaru_adk.background import PerProcess
from kitaru_adk.errors import KitaruBackendError

FAILURES = (RuntimeError, ValueError, OSError)
"""What the SDK raises for bad settings and for a server that it cannot reach, beside its own `TemporalError`."""


class _Clients:
    def __init__(self) -> None:
        self.runtime = Runtime(telemetry=TelemetryConfig())  # the SDK's default one would not survive a fork
        self.by_address: dict[str, Client] = {}


_clients = PerProcess(_Clients)


async def client(address: str) -> Client:
    """Namespace, TLS and API key are the SDK's own settings, from its variables and its file."""
    clients = _clients.get()
    if address not in clients.by_address:
        options = ClientConfig.load_client_connect_config()
        options["target_host"] = address
        clients.by_address.setdefault(address, await Client.connect(**options, runtime=clients.runtime))
    return clients.by_address[address]


def unusable(address: str, error: BaseException) -> KitaruBackendError:
    cause = "it did not answer in time" if isinstance(error, TimeoutError) else " ".join(str(error).split())
    return KitaruBackendError(
        f"Temporal at {address!r} cannot be used: {cause.rstrip('.')}. Check that it is running at that HOST:PORT, "
        "and $TEMPORAL_NAMESPACE, $TEMPORAL_API_KEY and the $TEMPORAL_TLS settings."
    )
