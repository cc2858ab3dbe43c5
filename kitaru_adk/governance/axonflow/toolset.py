"""The platform's own MCP server, as tools for an agent."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.governance.axonflow.settings import CLIENT_HEADER, Account, client_name, text_setting

if TYPE_CHECKING:
    from google.adk.tools.mcp_tool.mcp_toolset import McpToolset


def axonflow_mcp_toolset(
    endpoint: str | None = None,
    *,
    client_id: str | None = None,
    client_secret: str | None = None,
    bearer_token: str | None = None,
    mcp_path: str = "/mcp/",
    extra_headers: Mapping[str, str] | None = None,
) -> "McpToolset":
    """A streamable-HTTP toolset. A bearer token beats the client's credentials; with neither it sends none."""
    account = Account.of(endpoint, client_id, client_secret)
    if account.mistake:
        raise KitaruUsageError(f"axonflow_mcp_toolset: {account.mistake}.")
    if not isinstance(extra_headers, Mapping | None):
        raise KitaruUsageError(
            f"axonflow_mcp_toolset: extra_headers must be a dict; got {type(extra_headers).__name__}."
        )
    pairs = list((extra_headers or {}).items())
    if token := text_setting(bearer_token, "bearer_token"):
        pairs.insert(0, ("Authorization", f"Bearer {token}"))
    elif account.given_id or account.secret:
        pairs.insert(0, ("Authorization", account.authorization))
    headers = {}
    for name, value in [*pairs, (CLIENT_HEADER, client_name())]:
        if not all(isinstance(text, str) and text.isascii() and text.isprintable() for text in (name, value)):
            raise KitaruUsageError(f"axonflow_mcp_toolset: the header {name!r} must be a string of printable ASCII.")
        headers[name.lower()] = (name, value)  # the last wins, in any letter case
    try:
        from google.adk.tools.mcp_tool.mcp_session_manager import StreamableHTTPConnectionParams
        from google.adk.tools.mcp_tool.mcp_toolset import McpToolset
    except ImportError as error:
        raise KitaruUsageError('axonflow_mcp_toolset needs MCP. Run: pip install "google-adk[mcp]"') from error
    url = f"{account.endpoint}/{text_setting(mcp_path, 'mcp_path').lstrip('/')}"
    return McpToolset(connection_params=StreamableHTTPConnectionParams(url=url, headers=dict(headers.values())))
