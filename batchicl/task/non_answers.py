"""Texts with no content, such as "n/a" or "-", which no class fits unless the examples show otherwise."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from enum import Flag, auto

import regex

from batchicl.task.markup import without_markup
from batchicl.task.template import Fields

# These limits are rough choices, not tuned.
# A longer field is taken to have content, which spares nearly all texts any further work.
MAX_CHARACTERS = 40
# Where this share of the examples is as short as a non-answer, no text is too short to have a class.
SHORT_SHARE = 0.25
# An example that is as short as a non-answer has at most this many words.
SHORT_WORDS = 2
# It also has at most this many characters.
SHORT_CHARACTERS = 12

# Each phrase is matched against a text's letters and digits alone, so that case, spaces and punctuation do not matter.
_PHRASES = [
    "n?a|nan|nil+|null|none|non|nada|nothing|no|nope|nah|undefined|unknown|empty|blank|missing|void|x+|tb[acd]",
    "not?(applicable|available|answered|specified|provided|given|stated|really|atthistime|atthemoment|rightnow)",
    "doesnt?(ot)?apply|skip(ped)?|(left|intentionally)blank|(prefer|rather|idrather)not(to)?(say|answer)",
    "(ihave)?no(further|other|more|additional)?(comments?|answers?|responses?|opinions?|remarks?|feedback|suggestions?)",
    "no(idea|clue|data|text|content|subject|message|reply|thanks|thankyou)",
    "(ihave)?(nothing|none)(else|more|further|much|really|atall|inparticular)?(to(add|say|report|mention))?",
    "(nothing|none)(comestomind|(that)?icanthinkof|atthistime|atthemoment|fornow|sofar|rightnow)",
    "i?(really)?(dont|donot)know|i?dunno|idk|dk|(im|iam)?(notsure|unsure)|i?cant(say|thinkofany(thing)?)",
    "asdf[a-l]*|qwerty",
    "ka|keine(angaben?|ahnung)?|keinkommentar|nichts|nein|weissnicht",  # German
    "rien|ras|aucune?|sansobjet|jenesaispas|pasdecommentaires?",  # French
    "ningun[oa]|nose|nsnc|sincomentarios?|noaplica|niente|nessuno|nenhuma?|naosei|nvt|geen",  # and others
]
_PHRASE = re.compile(f"(?!a$)(?:{'|'.join(_PHRASES)})")
# Spreadsheets and statistics packages write these codes for a missing value.
_CODE = re.compile(
    r"-\s?(?:1|7+|8+|9+|9+[78])(?:\.0+)?\W*"  # -1, -77, -998
    r"|9{2,}(?:\.0+)?"  # 99, 999.0
    r"|#(?:value|ref|name|div/0|num)[!?]"  # a spreadsheet's errors
    r"|\\n"  # a database's \N
)
_NUMBER = re.compile(r"\W*\d[\d\s.,]*\W*")
_EMOJI = regex.compile(r"\p{Extended_Pictographic}|\p{Regional_Indicator}|[:;=]-?[()]|[\u2605\u2606]|<3")
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
_ALPHANUMERIC = re.compile(r"[^\W_]")


class NonAnswer(Flag):
    """A text with no content takes one of these forms. Saved students hold the numbers, so add new forms last."""

    EMPTY = auto()
    PLACEHOLDER = auto()
    """A placeholder is a stock phrase, a code for a missing value, or punctuation alone."""
    NUMBER = auto()
    EMOJI = auto()


ALL_FORMS = ~NonAnswer(0)
_NO_FORM = NonAnswer(0)


def has_no_content(text: Fields, forms: NonAnswer = ALL_FORMS) -> bool:
    """Tell whether every field of a text is a non-answer in one of these forms, once any markup is gone.

    For a task, pass its `non_answers`, which lack the forms that its examples give a class.
    """
    for value in without_markup(text):
        form = _form_of(value)
        if form is None or form not in forms:
            return False
    return True


def forms_among(examples: Iterable[Fields]) -> NonAnswer:
    """Find the forms that some example has. An emoji also counts within a longer text, since it means the same."""
    found = _NO_FORM
    for text in examples:
        forms = [_form_of(value) for value in text]
        for form, value in zip(forms, text, strict=True):
            if form and None not in forms:
                found |= form
            if _EMOJI.search(value):
                found |= NonAnswer.EMOJI
    return found


def forms_without_class(examples: Sequence[Fields]) -> NonAnswer:
    """Find the forms that are out of scope, given the examples that have a class."""
    short = sum(_is_short(" ".join(text)) for text in examples)
    are_examples_short = len(examples) > 0 and short >= SHORT_SHARE * len(examples)
    possible = NonAnswer.EMPTY if are_examples_short else ALL_FORMS
    return possible & ~forms_among(examples)


def _is_short(text: str) -> bool:
    """Tell whether a text is as short as a non-answer."""
    if len(text) > SHORT_CHARACTERS:
        return False
    # In a script without spaces, a few wide characters make a whole sentence, so two of them count as a word.
    wide = sum(unicodedata.east_asian_width(character) == "W" for character in text)
    return max(len(text.split()), wide / 2) <= SHORT_WORDS


def _form_of(value: str) -> NonAnswer | None:
    """Return the form of non-answer that a field has, or None if it has content."""
    if len(value) > MAX_CHARACTERS and _ALPHANUMERIC.search(value):
        return None
    # Decomposing parts accents from their letters, and gives full-width letters their usual form.
    plain = (value if value.isascii() else unicodedata.normalize("NFKD", value)).casefold().strip()
    letters = _NOT_ALPHANUMERIC.sub("", plain)
    if not plain:
        return NonAnswer.EMPTY
    if not letters:
        return NonAnswer.EMOJI if _EMOJI.search(value) else NonAnswer.PLACEHOLDER
    if _PHRASE.fullmatch(letters) or _CODE.fullmatch(plain):
        return NonAnswer.PLACEHOLDER
    return NonAnswer.NUMBER if _NUMBER.fullmatch(plain) else None
