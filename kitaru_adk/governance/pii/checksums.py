"""Whether a run of characters can be a card number or an IBAN."""

import re
from typing import Final

_CARD: Final = re.compile(
    r"4(?:\d{12}|\d{15}|\d{18})"  # Visa
    r"|(?:5\d|2[2-7])\d{14}"  # Mastercard, Maestro, Mir
    r"|3[47]\d{13}"  # American Express
    r"|3[0689]\d{12}(?:\d\d)?"  # Diners Club
    r"|(?:35|6\d|8[12])\d{14,17}"  # JCB, Discover, UnionPay, RuPay
)

_COUNTRIES_BY_LENGTH: Final = {
    15: "NO",
    16: "BE",
    18: "DK FI FK FO GL NL SD",
    19: "MK SI",
    20: "AT BA EE KZ LT LU MN XK",
    21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA",
    23: "AE GI IL IQ OM SO TL",
    24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST",
    26: "IS TR",
    27: "BI DJ FR GR IT MC MR SM",
    28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA",
    30: "JO KW MU YE",
    31: "MT SC",
    32: "LC",
    33: "RU",
}
IBAN_LENGTHS: Final = {country: length for length, names in _COUNTRIES_BY_LENGTH.items() for country in names.split()}


def is_card(digits: str) -> bool:
    """Luhn's check alone passes one number in ten, so the issuer's prefix and length must fit too."""
    if not _CARD.fullmatch(digits):
        return False
    doubled = sum(sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (doubled + sum(map(int, digits[::-2]))) % 10 == 0


def is_iban(characters: str) -> bool:
    return int("".join(str(int(character, 36)) for character in characters[4:] + characters[:4])) % 97 == 1
