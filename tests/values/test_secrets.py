import pydantic
import pytest

from kitaru_adk import KitaruBackendError, checkpoint, configure, flow, values, wait
from tests.values.samples import Order

SECRET = "hunter2-" * 200


@checkpoint
def sign_in(token):
    return {"state": {"token": token}, "auth": {"auth_type": "apiKey", "api_key": token}}


@flow
def visit(token):
    return sign_in(token)


@pytest.fixture
def handle():
    configure(secret_state_keys=["token"])
    return visit.run(SECRET)


def test_secrets_are_in_no_file_listing_or_key(handle, client, tmp_path):
    assert handle.get()["state"]["token"] == SECRET
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir())
    assert client.executions.get(handle.exec_id).result["state"] == {"token": "<secret>"}
    assert values.fingerprint({"token": "a"}) == values.fingerprint({"token": "b"})


def test_only_the_owner_may_read_the_files(handle, tmp_path):
    modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.glob("store.db*")}
    assert modes == {f"store.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm", "-owners", ".key")}


def test_the_wrong_key_is_named_and_loses_nothing(handle):
    configure(encryption_key="another")
    with pytest.raises(KitaruBackendError, match="another key"):
        handle.get()
    configure(encryption_key=None)
    assert handle.get()["auth"]["api_key"] == SECRET


def test_an_empty_key_file_seals_nothing(handle, tmp_path):
    (tmp_path / "store.db.key").write_text("")
    with pytest.raises(KitaruBackendError, match=r"key file .* empty"):
        visit.run(SECRET)


def test_a_secret_name_does_not_hide_the_part_of_a_model_that_is_stored_under_that_name():
    configure(secret_state_keys=["extra", "token"])
    assert values.as_json(Order(item=1, more=2, token=SECRET)) == {
        "item": 1,
        "count": 1,
        "more": 2,
        "token": "<secret>",
    }


class Login(pydantic.BaseModel):
    token: str


@flow
def ask_for_login():
    return wait(schema=Login, name="login").token


def test_a_wait_can_be_answered_when_its_schema_has_a_field_with_a_secret_name(client):
    configure(secret_state_keys=["token"])
    handle = ask_for_login.run()
    client.executions.input(handle.exec_id, wait="login", value={"token": SECRET})
    assert handle.wait(timeout=10) == SECRET


def test_an_answer_is_sealed_also_by_a_process_that_does_not_know_the_secret_names(client, tmp_path):
    configure(secret_state_keys=["token"])
    handle = ask_for_login.run()
    configure(secret_state_keys=None)
    client.executions.input(handle.exec_id, wait="login", value={"token": SECRET})
    assert not any(SECRET.encode() in file.read_bytes() for file in tmp_path.glob("store.db*"))
    configure(secret_state_keys=["token"])
    assert handle.wait(timeout=10) == SECRET
