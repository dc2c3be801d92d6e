"""Noticing when many texts are in a language that the examples lack."""

import random
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property
from typing import Any

from batchicl.task.template import Fields

# Apart from MIN_ODDS, these limits are rough choices.
# Fewer texts show no share, and a single query should not wait for the identifier to load.
MIN_TEXTS = 20
# One check looks at this many texts at most, which bounds its time.
SAMPLE_TEXTS = 400
# The examples' languages are found from at most this many examples, evenly spaced.
MAX_EXAMPLES = 1_000
# The identifier reads this many characters from the start of each field.
MAX_CHARACTERS = 300
# A text is in another language if that is this many times as likely as all the examples' languages together. Of the
# English tuning tasks, even those with texts of a word or two, at most 1% of the rows pass for that.
MIN_ODDS = 10
# Fewer foreign texts than this may be the identifier's mistakes, and are ignored.
MIN_FOREIGN_TEXTS = 4
# A smaller share of foreign texts than this is ignored too.
MIN_FOREIGN_SHARE = 0.05
# A text is clearly in a language from this probability on.
CLEAR = 0.5
# Codes and made-up words are unlike the examples' language too, but fewer of them than this are clearly in another.
CLEAR_SHARE = 0.6
# A watch may look at this many texts to begin with.
FIRST_TEXTS = 2_000
# After those, it looks at only one text in this many, so that a long job takes no longer.
THEN_ONE_IN = 1_000
# A warning names at most this many languages.
NAMED_LANGUAGES = 3
# A language that is more than this many times rarer than the commonest is mostly a mistake for it, and is not named.
MAX_RARITY = 5

# The identifier gives this code to a text that is in no language.
_NO_LANGUAGE = "zxx"
# The identifier often takes a standard language for one of its varieties, so those count as one.
_STANDARD_OF = {"wuu": "zh", "yue": "zh", "ary": "ar", "arz": "ar", "nn": "no", "pcm": "en"}
_NAMES = (
    "ace Acehnese,af Afrikaans,am Amharic,an Aragonese,ar Arabic,as Assamese,"
    "az Azerbaijani,be Belarusian,bg Bulgarian,bn Bengali,br Breton,bs Bosnian,ca Catalan,cs Czech,cy Welsh,da Danish,"
    "de German,el Greek,en English,eo Esperanto,es Spanish,et Estonian,eu Basque,fa Persian,fi Finnish,fo Faroese,"
    "fr French,fy Frisian,ga Irish,gd Scottish Gaelic,gl Galician,gu Gujarati,ha Hausa,he Hebrew,hi Hindi,hr Croatian,"
    "ht Haitian Creole,hu Hungarian,hy Armenian,id Indonesian,ig Igbo,is Icelandic,it Italian,ja Japanese,jv Javanese,"
    "ka Georgian,kk Kazakh,km Khmer,kn Kannada,ko Korean,ku Kurdish,ky Kyrgyz,la Latin,lb Luxembourgish,lo Lao,"
    "lt Lithuanian,lv Latvian,mg Malagasy,mk Macedonian,ml Malayalam,mn Mongolian,mr Marathi,ms Malay,mt Maltese,"
    "my Burmese,ne Nepali,nl Dutch,no Norwegian,oc Occitan,om Oromo,or Odia,pa Punjabi,"
    "pl Polish,ps Pashto,pt Portuguese,ro Romanian,ru Russian,rw Kinyarwanda,si Sinhala,sk Slovak,"
    "sl Slovene,so Somali,sq Albanian,sr Serbian,sv Swedish,sw Swahili,ta Tamil,te Telugu,tg Tajik,th Thai,tk Turkmen,"
    "tl Tagalog,tr Turkish,tt Tatar,ug Uyghur,uk Ukrainian,ur Urdu,uz Uzbek,vi Vietnamese,xh Xhosa,"
    "yo Yoruba,zh Chinese,zu Zulu"
)
_NAME_OF = dict(entry.split(" ", 1) for entry in _NAMES.split(","))


class LanguageWatch:
    """A watch samples the texts that a model is given, and warns once of foreign languages. It changes no answer."""

    def __init__(self, find_known: Callable[[], Collection[str]]) -> None:
        """Start a watch. `find_known` returns the codes of the examples' languages, when they are first needed."""
        self._find_known = find_known
        self._allowance: float = FIRST_TEXTS
        self.has_warned = False

    @cached_property
    def known(self) -> Collection[str]:
        """The examples are in the languages with these codes."""
        return self._find_known()

    def check(self, texts: Sequence[Fields]) -> None:
        """Look at a sample of these texts if the allowance covers it, and warn if many are in other languages."""
        self._allowance += len(texts) / THEN_ONE_IN
        size = min(len(texts), SAMPLE_TEXTS)
        if self.has_warned or not MIN_TEXTS <= size <= self._allowance or not self.known:
            return
        self._allowance -= size
        sample = random.Random(0).sample(texts, size)
        remark = describe_foreign(sample, self.known)
        if remark:
            self.has_warned = True
            warnings.warn(remark, stacklevel=2)


def languages_of(examples: Sequence[Fields]) -> list[str]:
    """List the codes of the languages that some example is clearly in, and that of all the examples together."""
    step = 1 + len(examples) // MAX_EXAMPLES
    starts = [_start_of(text) for text in sorted(examples)[::step]]
    if not any(starts):
        return []
    overall, _ = _likeliest_language(" ".join(starts))
    clear = {language for language, probability in map(_likeliest_language, starts) if probability >= CLEAR}
    return sorted({overall, *clear})


def foreign_share(texts: Sequence[Fields], examples: Sequence[Fields]) -> float:
    """Estimate the share of the texts that are in languages which the examples lack, from the first of them."""
    if len(texts) < MIN_TEXTS:
        return 0.0
    known = languages_of(examples)
    if not known:
        return 0.0
    sample = texts[:SAMPLE_TEXTS]
    return _count_foreign(sample, known).total() / len(sample)


def _count_foreign(texts: Sequence[Fields], known: Collection[str]) -> Counter[str]:
    """Count the texts of each language that is not `known`. The counts are empty if such texts are few or doubtful."""
    counts = Counter[str]()
    clear = 0
    for probabilities in map(_probabilities, map(_start_of, texts)):
        language, probability = probabilities.most_common(1)[0]
        of_known = sum(probabilities[code] for code in known)
        if language != _NO_LANGUAGE and probability > MIN_ODDS * of_known:
            counts[language] += 1
            clear += probability >= CLEAR
    are_many = counts.total() >= max(MIN_FOREIGN_TEXTS, MIN_FOREIGN_SHARE * len(texts))
    return counts if are_many and clear >= CLEAR_SHARE * counts.total() else Counter()


def describe_foreign(texts: Sequence[Fields], known: Collection[str]) -> str | None:
    """Return a warning if many of the texts are in none of the `known` languages, and otherwise None."""
    counts = _count_foreign(texts, known)
    if not counts:
        return None
    codes = [code for code, count in counts.most_common() if MAX_RARITY * count >= max(counts.values())]
    names = [_NAME_OF.get(code, f"the language {code!r}") for code in codes[:NAMED_LANGUAGES]]
    if len(codes) > NAMED_LANGUAGES:
        names.append("other languages")
    listed = names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
    return (
        f"About {counts.total() / len(texts):.0%} of the texts seem to be in {listed}, which the examples lack. "
        "Their answers are likely to be worse. Label some of those texts, and add them to the examples."
    )


def _likeliest_language(text: str) -> tuple[str, float]:
    """Return the code of a text's likeliest language, and its probability."""
    return _probabilities(text).most_common(1)[0]


def _start_of(text: Fields) -> str:
    return " ".join(value[:MAX_CHARACTERS] for value in text)


def _probabilities(text: str) -> Counter[str]:
    """Return each language's probability for a text, by the language's code."""
    found: Any = Counter(dict(_identifier().rank(text)))
    for variety, standard in _STANDARD_OF.items():
        found[standard] += found.pop(variety, 0)
    return found


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # its model takes over half a second to load

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
