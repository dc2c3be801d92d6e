"""The test of whether a writer's own words say nothing but hello and goodbye.

The phrases are listed, since the regression on words also takes a curt message such as "Unsubscribe" for boilerplate.
"""

import regex

_HELLO = (
    r"hello|hi|hey|dear|greetings|good (?:morning|afternoon|evening|day)|hallo|guten (?:tag|morgen|abend)|liebe[rs]?|"
    r"sehr geehrte[rs]?|bonjour|bonsoir|salut|hola|buen[oa]s (?:días|tardes)|olá|bom dia|ciao|buongiorno|hej|"
    r"to whom it may concern|morning|howdy|здравствуйте|привет|你好|您好|こんにちは|안녕하세요"
)
# These words may stand in a greeting in place of a name, or beside one.
_ADDRESSEE = (
    r"all|again|there|team|support|customer|service|care|help ?desk|everyone|everybody|folks|guys|colleagues?|sirs?|"
    r"madam|and|or|und|zusammen|m[rs]s?\.?|dr\.?"
)
# These phrases pass a message on, or are merely polite.
_FILLER = (
    r"fyi|(?:please )?see (?:the (?:e-?mail|message|thread) )?below|as below|any (?:updates?|news)(?: on this)?|"
    r"(?:i )?hope (?:you are|you're|all is) well|sent from my \w+|forwarding(?: this)?|please (?:advise|help)"
)
_GOODBYE = (
    r"(?:many )?thanks|thank you|cheers|(?:best |kind |warm )?regards|best(?: wishes)?|(?:yours )?sincerely|"
    r"mit freundlichen grüßen|(?:viele |beste )?grüße|danke|cordialement|merci|saludos|gracias"
)
_NAME = r"\p{Lu}\p{Ll}+"
# An opening is a hello with up to four names or addressees, such as "Dear Sir or Madam".
_OPENING = rf"(?i:{_HELLO})(?:[ /](?:{_NAME}|(?i:{_ADDRESSEE}))){{0,4}}(?:, (?i:{_ADDRESSEE}))?"
# A signature is a goodbye, and after a comma or a line break, a name of up to three words.
_SIGNATURE = rf"(?i:{_GOODBYE})(?:,\s+|[.!]? *\n\s*){_NAME}(?: {_NAME}){{0,2}}"
_COURTESY = rf"(?:{_OPENING}|{_SIGNATURE}|(?i:{_FILLER}))"
# A greeting is up to seven such phrases. Thanks alone may be the whole message, so they cannot be the first.
_ONLY_GREETING = regex.compile(rf"\W*+{_COURTESY}\b\W*+(?:(?:{_COURTESY}|(?i:{_GOODBYE}))\b\W*+){{0,6}}")


def is_only_greeting(text: str) -> bool:
    """Return whether the text consists only of hellos, signatures and polite filler."""
    return bool(_ONLY_GREETING.fullmatch(text))
