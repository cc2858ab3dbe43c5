import pytest


def pytest_addoption(parser):
    parser.addoption("--all-crashes", action="store_true", help="every point, shape, strategy and service")


@pytest.fixture(autouse=True)
def no_google_credentials(monkeypatch):
    """Otherwise ADK 2.12's MCP client looks for Google's default credentials before it connects over HTTP."""
    monkeypatch.setenv("GOOGLE_API_USE_CLIENT_CERTIFICATE", "false")


def pytest_terminal_summary(terminalreporter):
    passed = [dict(report.user_properties) for report in terminalreporter.stats.get("passed", ())]
    if counted := [properties for properties in passed if "crash_points" in properties]:
        points, kills = (sum(properties[name] for properties in counted) for name in ("crash_points", "kills"))
        terminalreporter.write_line(
            f"{points} crash points and {kills} kills in {len(counted)} crash tests that passed"
        )
