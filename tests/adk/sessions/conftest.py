from tests.adk.turn.conftest import adk_is_loaded, pytest_generate_tests

__all__ = ["adk_is_loaded", "pytest_generate_tests"]
