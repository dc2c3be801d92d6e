"""Whether a writer's own words say nothing but hello and goodbye.

The phrases are listed, since the regression on words also takes a curt message such as "Unsubscribe" for boilerplate.
"""

import regex

_HELLO = (
    r"hello|hi|hey|dear|greetings|good (?:morning|afternoon|evening|day)|hallo|guten (?:tag|morgen|abend)|liebe[rs]?|"
    r"sehr geehrte[rs]?|bonjour|bonsoir|salut|hola|buen[oa]s (?:días|tardes)|olá|bom dia|ciao|buongiorno|hej|"
    r"to whom it may concern|morning|howdy|здравствуйте|привет|你好|您好|こんにちは|안녕하세요"
)
_ANYONE = (
    r"all|again|there|team|support|customer|service|care|help ?desk|everyone|everybody|folks|guys|colleagues?|sirs?|"
    r"madam|and|or|und|zusammen|m[rs]s?\.?|dr\.?"
)
_FILLER = (
    r"fyi|(?:please )?see (?:the (?:e-?mail|message|thread) )?below|as below|any (?:updates?|news)(?: on this)?|"
    r"(?:i )?hope (?:you are|you're|all is) well|sent from my \w+|forwarding(?: this)?|please (?:advise|help)"
)
_GOODBYE = (
    r"(?:many )?thanks|thank you|cheers|(?:best |kind |warm )?regards|best(?: wishes)?|(?:yours )?sincerely|"
    r"mit freundlichen grüßen|(?:viele |beste )?grüße|danke|cordialement|merci|saludos|gracias"
)
_NAME = r"\p{Lu}\p{Ll}+"
_OPENING = rf"(?i:{_HELLO})(?:[ /](?:{_NAME}|(?i:{_ANYONE}))){{0,4}}(?:, (?i:{_ANYONE}))?"
_SIGNATURE = rf"(?i:{_GOODBYE})(?:,\s+|[.!]? *\n\s*){_NAME}(?: {_NAME}){{0,2}}"
_COURTESY = rf"(?:{_OPENING}|{_SIGNATURE}|(?i:{_FILLER}))"
# Thanks alone may be the whole message, so they count only after something else.
_ONLY_GREETING = regex.compile(rf"\W*+{_COURTESY}\b\W*+(?:(?:{_COURTESY}|(?i:{_GOODBYE}))\b\W*+){{0,6}}")


def is_only_greeting(text: str) -> bool:
    return bool(_ONLY_GREETING.fullmatch(text))
