"""The project's checks. `nox` runs them all; `nox -s tests -- -k replay` passes arguments on to pytest."""

import nox

LOWEST_ADK = "2.12.0"

nox.options.default_venv_backend = "uv"


@nox.session
def lint(session: nox.Session) -> None:
    session.install("ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    session.install("-e", ".", "mypy", "types-jsonschema")
    session.run("mypy")


@nox.session
def layers(session: nox.Session) -> None:
    session.install("-e", ".", "import-linter")
    session.run("lint-imports")


@nox.session
def tests(session: nox.Session) -> None:
    session.install("-e", ".[test]")
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session(name="lowest-adk")
def lowest_adk(session: nox.Session) -> None:
    """The tests that touch ADK, on the oldest release that is supported."""
    session.install("-e", ".[test]", f"google-adk=={LOWEST_ADK}")
    session.run("pytest", "-n", "auto", *(session.posargs or ["tests/adk", "tests/testing"]))
