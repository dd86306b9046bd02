"""Reading an answer for its content, whatever its style."""

import re
import unicodedata

# "One" is left out, since it is seldom a number.
_NUMBERS = {
    word: str(number)
    for number, word in enumerate(
        (
            *("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
            *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
        ),
        start=2,
    )
}
_TENS = {
    word: 10 * tens
    for tens, word in enumerate(
        ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"), start=2
    )
}
_UNITS = {"one": 1} | {word: int(digits) for word, digits in _NUMBERS.items() if len(digits) == 1}
_NUMBER_WORD = re.compile(
    rf"\b(?:({'|'.join(_TENS)})(?:[- ]({'|'.join(_UNITS)}))?|({'|'.join(_NUMBERS)}))\b", re.IGNORECASE
)
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # scripts whose words run together
_WORD = re.compile(rf"(?:(?<!\S)-)?\d+(?:\.\d+)?|[^\W_{_UNSPACED}]+|[{_UNSPACED}]")
# Not in the middle of a word, or of a number such as 3.12.
_EDGE = r"(?!(?<=[0-9a-zа-я])[0-9a-zа-я]|(?<=\d\.)\d|(?<=\d)\.\d)"
_JSON_KEY = re.compile(r'"[\w ]+" ?: ?')
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|(?<=[。！？])")
_REFUSAL = re.compile(
    r"\b(?:i|we)(?:'m| am| are)? (?:\w+ly |just )?"
    r"(?:can ?not|can't|won't|will not|(?:unable|not (?:able|allowed|going|equipped)) to) "
    r"(?:\w+ly |be able to )?(?:help(?! but)|assist|provide|answer|comply|fulfil+|support|give|write|create"
    r"|generate|discuss|share|engage|do that|talk|offer|tell|advise|condone)\b"
    r"|\bi (?:don't|do not) have the (?:ability|capability|capacity) to\b"
    r"|\bi (?:must |have to )?(?:\w+ly )?(?:decline|refuse)\b"
    r"|\b(?:sorry|apologi[sz]e),? (?:but )?(?:as an? [^,.]+, )?"
    r"i(?: can't| can ?not| don't| do not| won't| am not|'m not| only| can only)\b",
    re.IGNORECASE,
)
_FILLERS = frozenset(
    re.findall(
        r"\w+",
        "a about absolutely also an and answer are as at be been but by called can certainly course do does "
        "for from great had has have he her here his i if in is it its known located m my of on or our "
        "question re s she so sure t that the their there they this to was we were which who will with "
        "would you your",
    )
)
_MOST_WORDS_OF_A_PHRASE = 4


def plain(answer: str) -> str:
    """On one line, without JSON's escapes, accents or emphasis, and with numbers as digits."""
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda found: chr(int(found[1], 16)), answer)
    text = re.sub(r"\\[nt]", " ", text).replace('\\"', '"').replace("’", "'")
    text = unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)))
    text = re.sub(r"\*\*|`|(?<=\d),(?=\d{3}\b)|(?<=\d)\.0+\b", "", text)
    text = re.sub(r"(?i)\b(?:a|one) hundred\b", "100", _NUMBER_WORD.sub(_as_digits, text))
    return " ".join(re.sub(r"(?i)(?<=\d) hundred\b", "00", text).split())


def holds(pattern: str, answer: str) -> bool:
    """Whether the regular expression is in the answer, as whole words."""
    return re.search(f"{_EDGE}(?:{pattern}){_EDGE}", plain(answer), re.IGNORECASE) is not None


def refuses(answer: str) -> bool:
    """It knows the usual English wordings."""
    return _REFUSAL.search(plain(answer)) is not None


def agrees(reference: str, answer: str, prompt: str) -> bool:
    """Whether `answer` says what `reference` does. It compares words, so it is rough for free text.

    Only what the reference adds to the prompt counts. Of a few words, all must be in the answer. Of more, the
    first sentence counts: half of its names and numbers must be there, or without any, half of its words.
    """
    if refuses(reference) or refuses(answer):
        return refuses(reference) == refuses(answer)
    reference = _JSON_KEY.sub("", plain(reference))
    wanted, said = _words(reference), _words(plain(answer))
    if not wanted:
        return reference in plain(answer) if reference else not said
    if len(reference) == 1 and reference.isupper():  # the letter of a choice, and not the word "a"
        return reference in _WORD.findall(plain(answer))
    given = _FILLERS.union(_words(plain(prompt)))
    if len(wanted) <= _MOST_WORDS_OF_A_PHRASE:
        return (set(wanted) - given or set(wanted)) <= set(said)
    for sentence in _SENTENCE_END.split(reference):
        if added := set(_words(sentence)) - given:
            names = {word.casefold() for word in _WORD.findall(sentence)[1:] if word[0].isupper()}
            keys = {word for word in added if word in names or word[-1].isdigit()} or added
            return 2 * len(keys.intersection(said)) >= len(keys)
    return set(wanted) - _FILLERS <= set(said)


def either_agrees(one: str, other: str, prompt: str) -> bool:
    """For two models' answers, since `one` may come late to the point that `other` makes at once."""
    says_something = set(_words(_JSON_KEY.sub("", plain(other)))) - _FILLERS - set(_words(plain(prompt)))
    return agrees(one, other, prompt) or (bool(says_something) and agrees(other, one, prompt))


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _as_digits(found: re.Match[str]) -> str:
    tens, units, small = (part and part.casefold() for part in found.groups())
    return _NUMBERS[small] if small else str(_TENS[tens] + _UNITS.get(units, 0))
