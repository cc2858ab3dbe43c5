"""What the fixtures of real servers share."""

import os
import socket

import pytest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def require(program, name, how):
    """Skip a test whose program is missing. In CI, which installs them all, fail it."""
    if program is None:
        (pytest.fail if os.environ.get("KITARU_ADK_REQUIRE_SERVERS") else pytest.skip)(f"{name} is missing: {how}")
    return program
