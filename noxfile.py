"""The project's checks. `nox` runs the quick ones; `nox -s tests -- -k replay` passes arguments on to pytest."""

import tempfile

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
    session.install("-e", ".[all]", "mypy", "types-jsonschema", "types-pyyaml")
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
    """The tests that depend most on ADK, on the oldest release that is supported."""
    session.install("-e", ".[test]", f"google-adk=={LOWEST_ADK}")
    paths = ["tests/adk", "tests/testing/test_scripted_model.py", "tests/testing/test_comparable_session.py"]
    paths.append("tests/serving/test_server.py")
    # A whole-turn checkpoint touches little of ADK, so the shapes alone try it here.
    names = "(test_shapes.py or not runner_call) and not litellm"
    subset = [*paths, "--costly", "-k", names]
    session.run("pytest", "-n", "auto", *(session.posargs or subset))


@nox.session(default=False)
def crashes(session: nox.Session) -> None:
    """Kill every agent shape at every crash point, under each strategy and session service, and print the count."""
    session.install("-e", ".[test]")
    # No xdist: the harness keeps every core busy by itself.
    matrix = ["tests/adk/shapes", "--all-crashes", "--costly", "-k", "being_killed or second_message"]
    session.run("pytest", *matrix, *session.posargs)
    session.run("pytest", "tests/runtime/engine/test_generated_flows.py", "--costly", "--generated-flows=500")


@nox.session(default=False)
def upgrade(session: nox.Session) -> None:
    """Record every agent shape on the oldest ADK that is supported, then resume and replay it on the newest."""
    with tempfile.TemporaryDirectory() as folder:
        session.install("-e", ".[test]", f"google-adk=={LOWEST_ADK}")
        session.run("python", "-m", "tests.release.upgrade", "record", folder)
        session.install("--upgrade", "-e", ".[test]")
        session.run("python", "-m", "tests.release.upgrade", "check", folder)


@nox.session(default=False)
def peers(session: nox.Session) -> None:
    """The same faults on ours, DBOS, Temporal's plugin and ADK's resumability. Needs `temporal`."""
    session.install("-e", ".", "dbos", "dbos-google-adk", "temporalio-google-adk", "pytest")
    session.run("python", "-m", "tests.peers", *session.posargs)


@nox.session(default=False)
def soak(session: nox.Session) -> None:
    """500 executions on PostgreSQL and Temporal, while workers are killed and each server restarts. Needs both."""
    session.install("-e", ".[test]", env={"UV_COMPILE_BYTECODE": "1"})
    session.run("python", "-m", "tests.workers.soak", *session.posargs)


@nox.session(name="soak-serving", default=False)
def soak_serving(session: nox.Session) -> None:
    """200 users chat with two replicas on PostgreSQL, while replicas are killed and clients reconnect."""
    session.install("-e", ".[test]", env={"UV_COMPILE_BYTECODE": "1"})
    session.run("python", "-m", "tests.serving.soak", *session.posargs)


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Measure beside bare ADK, DBOS and Tracekit. `nox -s bench -- turns --chart FILE` runs one and draws it."""
    products = ["dbos", "dbos-google-adk", "tracekit-ai"]
    session.install("-e", ".[dashboard,governance]", *products, "matplotlib", env={"UV_COMPILE_BYTECODE": "1"})
    session.run("python", "-m", "tests.benchmarks", *session.posargs)
