"""The marks around a figure that may change its value: signs, brackets, credit and debit, and words of scale."""

from typing import NamedTuple

import regex

DASHES = "-\u2010\u2011\u2012\u2013\u2014\u2015\u2212\ufe58\ufe63\uff0d\u02d7\u2796"

# Each word of scale multiplies a figure by this power of ten.
_POWERS = {
    word: power
    for power, words in {
        2: "hundred 百",
        3: "k thousand tsd tausend mil mille mila тыс тысяч тысячи हज़ार हजार 千 천",
        4: "万 萬 만",
        5: "lakh lakhs lac lacs लाख",
        6: "m mm mn mln mio million millions millionen miljoen millón millones milione milioni milhão milhões млн mill",
        7: "cr crore crores करोड़",
        8: "亿 億 억",
        9: "b bn billion billions mrd mld milliard milliards milliarde milliarden miljard miliardi млрд bil bln",
        12: "t tn trn trillion trillions billionen tril",
    }.items()
    for word in words.split()
}
# These letters are also units and parts of names, as in "5m of cable" and "seat 12B".
SCALE_LETTERS = ("k", "m", "mm", "b", "t")
SCALE_WORDS = [word for word in _POWERS if word not in SCALE_LETTERS]
# "mil" is a thousand in Spanish and a million in English. "cr" is a crore in India, and a credit on any statement.
_WORDS_OF_SEVERAL_MEANINGS = {"mil": (10**3, 10**6, 1), "mill": (10**6, 1), "cr": (1, -1, 10**7)}

# These codes of ISO 4217 are in wide use. Any three capitals would also take in "INV-250" and "(VAT 20)".
_CODES = (
    "AED|ARS|AUD|BDT|BGN|BHD|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|DZD|EGP|ETB|EUR|GBP|GHS|HKD|HUF|IDR|ILS|INR|IQD|IRR|ISK|"
    "JOD|JPY|KES|KRW|KWD|KZT|LKR|MAD|MXN|MYR|NGN|NOK|NPR|NZD|OMR|PEN|PHP|PKR|PLN|QAR|RMB|RON|RSD|RUB|SAR|SEK|SGD|THB|"
    "TND|TRY|TWD|TZS|UAH|UGX|USD|UYU|VND|XAF|XOF|ZAR"
)
_NAMES = r"(?i:usd|eur|gbp|chf|inr|dollars?|euros?|rupees?)|(?:Rs|Rp|RM|[Kk]r|S?Fr|zł|Kč|\u0440\u0443\u0431)\.?"
_SYMBOL = r"(?:(?<!\p{L})[A-Z]{1,3})?\p{Sc}"  # $, US$
_CODE_OR_NAME = rf"(?<!\p{{L}})(?:{_CODES}|{_NAMES})(?!\p{{L}})"
_CURRENCY = rf"(?:{_SYMBOL}|{_CODE_OR_NAME}|[元円원])"
# This matches a space within a line, or an invisible sign of direction, as surrounds a minus in Arabic and Hebrew.
_SPACE = r"[\p{Zs}\t\u200e\u200f\u061c]"
_GAP = rf"{_SPACE}{{0,12}}"
_DASH = f"[{DASHES}]"
# Between a minus and its figure, any code is taken for a currency, and so is the rand's "R".
_PREFIX = rf"(?:(?:{_CURRENCY}|[A-Z]{{3}}|R){_GAP})?"
_SUFFIX = rf"(?:{_GAP}{_CURRENCY})?"
# A dash that touches one of these joins or parts two words. Chinese, Japanese and Thai put no space before a minus.
_JOINED = rf"(?:[^\W\p{{Han}}\p{{Hiragana}}\p{{Katakana}}\p{{Thai}}]|[{DASHES}.%/\p{{Sc}}元円])"
_LINE_END = rf"{_GAP}(?:[\r\n]|$)"
# After these, a sentence needs its value next, so a dash there is unlikely to be punctuation.
_LINKS = r"[:=(]|\b(?i:of|is|was|are|were|be|at|to|by|for|now)"


def _before(pattern: str) -> regex.Pattern:
    """Compile a pattern that is matched backwards, so that it ends where a figure starts."""
    return regex.compile(pattern, regex.REVERSE)


_CURRENCY_BEFORE = _before(rf"{_CURRENCY}{_GAP}[{DASHES}(]?{_GAP}")
_CURRENCY_AFTER = regex.compile(rf"[{DASHES})]?{_GAP}{_CURRENCY}(?!{_GAP}\d)")
_RUPEES_BEFORE = _before(rf"(?:[₹₨]|(?i:INR|Rs\.?)){_GAP}")
# In "250€-300€" and "250 EUR-300 EUR", the currency before the dash is the other figure's.
_RANGE_START = _before(rf"\d\p{{L}}{{0,2}}(?P<space>{_SPACE})?{_CURRENCY}(?:{_DASH}|{_GAP}{_DASH}{_SPACE})")
_MINUS = _before(
    rf"(?<!{_JOINED})(?!(?<=:)-.){_DASH}[\u200e\u200f]?{_PREFIX}"  # -250, -$250
    rf"|(?<={_CURRENCY}{_GAP}){_DASH}"  # $-250, USD-250
    rf"|(?<![\d%]{_SUFFIX}{_GAP})\u2212{_GAP}{_PREFIX}"  # a true minus needs no contact, unless it subtracts
)
# In India, ":-" is only a colon. So "Total:- $250" has no sign, and "Total:-$250" may have one.
_LOOSE_MINUS = _before(
    rf"(?<=(?:{_LINKS}|{_CURRENCY}){_GAP})(?!(?<=:)-{_SPACE}){_DASH}{_GAP}{_PREFIX}"  # is - 250
    rf"|(?:[▲△]|(?<!\d{_SUFFIX}{_GAP})\b(?i:minus)){_GAP}{_PREFIX}"  # ▲250, minus 250
    rf"|\b(?i:negative){_GAP}{_CURRENCY}{_GAP}"  # negative $250
)
_PARTING_DASH = _before(rf"(?<![\d%]{_SUFFIX}{_GAP}){_DASH}{_GAP}{_PREFIX}")
_OPENING = _before(rf"[(<\uff08]{_GAP}(?:{_CURRENCY}{_GAP})?")
_CLOSING = regex.compile(rf"{_SUFFIX}(?P<percent>{_GAP}%)?{_GAP}[)>\uff09]")
_TRAILING_MINUS = regex.compile(
    rf"{_SUFFIX}(?:{_DASH}(?![{DASHES}\w>]|{_CURRENCY}{_GAP}\d|,? (?:and|or|to)\b)"  # but not "5- or 10-year"
    rf"|{_SPACE}{_DASH}(?={_LINE_END}|[.,;)](?!\d)))"
)
# "Dr" before a name is a title.
_LEDGER_AFTER = regex.compile(rf"{_SUFFIX}{_GAP}\(?(?!Dr\.? \p{{Lu}}\p{{Ll}})(?P<side>(?i:cr|dr))\b\)?")
_LEDGER_BEFORE = _before(rf"(?<!\d{_SUFFIX}{_GAP})\b(?P<side>CR|DR|Cr|Dr)[.:]?{_GAP}(?:{_CURRENCY}{_GAP})?")
_SIDE_WORD = r"\b(?P<side>(?i:credit|debit))\b"
# Before these, the word names a thing, as in "a $250 credit card payment", and no side of a ledger.
_COMPOUNDS = (
    "card|limit|line|score|rating|report|check|union|facility|facilities|agreement|application|account|history|"
    "insurance|monitoring|protection|fee|charge|hour|point|term|risk|bureau"
)
_WORD_AFTER = regex.compile(
    rf"{_SUFFIX}{_GAP}(?:\(|(?i:in){_SPACE})?{_SIDE_WORD}(?!:|(?:{_GAP}|{_DASH})(?i:(?:{_COMPOUNDS})s?)\b)\)?"
)
_AMOUNT = rf"(?:{_CURRENCY}{_GAP}[\d.,]{{1,20}}|[\d.,]{{1,20}}(?:[.,]\d\d|{_GAP}{_CURRENCY}))"
# In "$100 credit $250 debit", "credit" belongs to the amount before it. In "Debit $100 Credit $250" it does not, since
# that amount has a word of its own.
_TAKEN = rf"(?<!(?i:credit|debit):?{_GAP}(?:{_CURRENCY}{_GAP})?|[\d.,]){_AMOUNT}{_GAP}"
_WORD_BEFORE = _before(
    rf"(?<!\b(?i:(?:line|letter)s? of|available|remaining){_GAP})"  # These name a limit, and no entry.
    rf"(?:{_SIDE_WORD}:|(?<!{_TAKEN}){_SIDE_WORD}(?:{_SPACE}(?:(?i:of)|{_DASH}))?){_GAP}(?:{_CURRENCY}{_GAP})?"
)
# The marks for each side of a ledger have these names.
_CREDIT = ("CR", "credit")
_DEBIT = ("DR", "debit")


class Mark(NamedTuple):
    """A mark stands by a figure and may multiply it, as a minus or the word "million" does."""

    name: str
    """Marks of one name are taken to mean the same throughout a field."""
    start: int
    end: int
    factors: tuple[int, ...]
    """The mark may stand for any of these factors. The likeliest comes first."""
    is_clear: bool
    """If true, the first factor holds where no example shows another."""


class Figure(NamedTuple):
    """A figure is a run of digits in a text, with any words of scale after them."""

    text: str
    start: int
    end: int

    @property
    def has_currency(self) -> bool:
        """This is true if a currency stands just before or after the figure."""
        return bool(self.follows(_CURRENCY_BEFORE) or self.precedes(_CURRENCY_AFTER))

    def follows(self, pattern: regex.Pattern) -> regex.Match | None:
        """Match a backward pattern, as `_before` compiles it, against the text that ends where the figure starts."""
        return pattern.match(self.text, 0, self.start)

    def precedes(self, pattern: regex.Pattern) -> regex.Match | None:
        """Match a pattern against the text that starts where the figure ends."""
        return pattern.match(self.text, self.end)


def sign_mark(figure: Figure, is_count: bool) -> Mark | None:
    """Find the mark that may make a figure negative, trying the clearest marks first."""
    range_start = figure.follows(_RANGE_START)
    if range_start and (not range_start["space"] or figure.precedes(_CURRENCY_AFTER)):
        return None
    if minus := figure.follows(_MINUS):
        return _sign("minus", minus, usual=-1)
    opening = figure.follows(_OPENING)
    closing = figure.precedes(_CLOSING) if opening else None
    if opening and closing:
        # Brackets around a percentage or a plain count, as in "three (3) days", are seldom a sign.
        return _sign("brackets", opening, closing, usual=1 if is_count or closing["percent"] else None)
    if trailing := figure.precedes(_TRAILING_MINUS):
        return _sign("trailing minus", trailing)
    if ledger := figure.precedes(_LEDGER_AFTER) or figure.follows(_LEDGER_BEFORE):
        return _sign(ledger["side"].upper(), ledger)
    if loose := figure.follows(_LOOSE_MINUS):
        return _sign("loose minus", loose)
    if word := figure.follows(_WORD_BEFORE) or figure.precedes(_WORD_AFTER):
        # Unless the examples have a convention, "a $250 credit" is ordinary prose.
        return _sign(word["side"].lower(), word, usual=1)
    if dash := figure.follows(_PARTING_DASH):
        return _sign("parting dash", dash, usual=1)
    return None


def _sign(name: str, *places: regex.Match, usual: int | None = None) -> Mark:
    """Make the mark of a sign that covers these places. Without a `usual` factor, only an example can settle it."""
    start = min(place.start() for place in places)
    end = max(place.end() for place in places)
    factors = (-1, 1) if usual == -1 else (1, -1)
    return Mark(name, start, end, factors, is_clear=usual is not None)


def with_ledger_convention(meanings: dict[str, int]) -> dict[str, int]:
    """Return the marks' factors, completed by the convention that the examples show for credit and debit.

    If a side of the ledger is negative in one spelling, it is negative in all, and the other side is positive. A
    positive example shows no convention, since it may be prose, or from a field that has no signs.
    """
    shown_negative = {"CR" if name == "cr" else name for name, factor in meanings.items() if factor == -1}
    negative = [name for side in (_CREDIT, _DEBIT) if shown_negative.intersection(side) for name in side]
    if not negative:
        return meanings
    implied = {name: -1 if name in negative else 1 for name in (*_CREDIT, *_DEBIT)}
    return implied | meanings


def scale_mark(figure: Figure, start: int, end: int, is_money: bool) -> Mark:
    """Read a figure's word of scale at `start:end`. With `is_money`, a figure without a currency may be money too."""
    written = figure.text[start:end]
    word = written.strip().lstrip("-").lower()
    factor = 10 ** _POWERS[word]
    if word == "cr":
        # Examples of crores must not turn a statement's "$250.00 CR" into billions.
        is_credit = "CR" in written or (figure.has_currency and not figure.follows(_RUPEES_BEFORE))
        return Mark("CR" if is_credit else "cr", start, end, _WORDS_OF_SEVERAL_MEANINGS[word], is_clear=False)
    if word in _WORDS_OF_SEVERAL_MEANINGS:
        is_before_another = end < figure.end  # as in "5 mil millones"
        return Mark(word, start, end, _WORDS_OF_SEVERAL_MEANINGS[word], is_clear=is_before_another)
    if word not in SCALE_LETTERS:
        return Mark(word, start, end, (factor,), is_clear=True)

    # The letter may touch the digits, or a currency, as in "5 M€".
    is_joined = not written[0].isspace() or bool(regex.match(r"\p{Sc}", figure.text[end : end + 1]))
    # A "T" is also the German "Tausend", as in "5 T€".
    if is_joined and word != "t" and (figure.has_currency or written in ("k", "K", "M")):
        return Mark(word, start, end, (factor, 1), is_clear=True)
    if figure.has_currency or is_money:
        return Mark(word, start, end, (factor, 1), is_clear=False)
    return Mark(word, start, end, (1, factor), is_clear=True)
