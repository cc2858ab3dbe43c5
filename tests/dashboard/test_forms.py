"""From what was typed to an answer, and back."""

from decimal import Decimal

import pytest
from pydantic import BaseModel, Field

from kitaru_adk import KitaruWaitValidationError
from kitaru_adk.dashboard.forms import Form


class Address(BaseModel):
    street: str
    country: str = "NO"


class Credit(BaseModel):
    amount: Decimal = Field(gt=0, le=Decimal("99.95"))
    billing: Address | None = None
    depot: Address | None = Address(street="Dock 1")
    sender: Address = Address(street="Dock 2")
    note: str = "As agreed"


FORM = Form.of(Credit.model_json_schema())
NAMES = {" ".join((*field.within, field.label)).strip(): field for field in FORM.fields}


def typed(changes):
    texts = {label: field.initial for label, field in NAMES.items()} | {"Amount": "1.50"} | changes
    return {NAMES[label].name: text for label, text in texts.items()}


@pytest.mark.parametrize(
    ("changes", "meant"),
    [
        ({}, {}),
        ({"Amount": "99.95"}, {"amount": "99.95"}),
        ({"Billing Country": ""}, {}),
        ({"Billing Street": "Storgata 1"}, {"billing": {"street": "Storgata 1"}}),
        ({"Depot Street": "", "Depot Country": ""}, {"depot": None}),
        ({"Note": ""}, {"note": ""}),
    ],
)
def test_a_form_gives_what_was_meant_and_the_same_after_a_refusal(changes, meant):
    answer = FORM.read(typed(changes))
    again = FORM.read(FORM.texts_of(answer))
    assert Credit(**answer) == Credit(**again) == Credit(**{"amount": "1.50"} | meant)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"Amount": "0.00"}, "Amount must be more than 0"),
        ({"Amount": "99.96"}, "Amount must be at most 99.95"),
        ({"Billing Country": "DE"}, "Billing: Street must be filled in"),
        ({"Amount": "0", "Billing Country": "DE"}, "Amount must be more than 0. Billing: Street must be filled in"),
    ],
)
def test_a_slip_is_named_before_anything_is_recorded(changes, complaint):
    with pytest.raises(KitaruWaitValidationError) as refusal:
        FORM.read(typed(changes))
    assert str(refusal.value) == f"{complaint}. Nothing was recorded."
