"""Inputs that ask a text-to-text model for many kinds of task."""

from collections.abc import Sequence
from typing import Any

from layerkeep.kinds.general_texts import GeneralTexts

_LANGUAGES = ("German", "French", "Spanish", "Romanian", "Italian", "German", "French")
_ASKING_FOR_TEXT = (
    "Write a sentence about {word}.",
    "Write a sentence with these words: {word}, {other_word}",
    "Write the first line of a news article about {word}.",
    "Describe a photo of {word}.",
    "Write a short review of {word}.",
    "Tell a story about {word} and {other_word}.",
)
_TASKS = (
    "{text}",
    "translate English to {language}: {text}",
    "Translate to {language}: {text}",
    "{text}\nHow do you say this in {language}?",
    "Translate this sentence into {language}.\n{text}",
    "summarize: {text} {other}",
    "{text} {other}\nWrite a title for this text.",
    "Give a short summary.\n{text} {other}",
    "{text}\nWhat is this text about?",
    "{text}\nQuestion: {asked}\nAnswer:",
    "question: {asked} context: {text}",
    "Read the passage and answer the question.\n{text} {other}\n{asked}",
    "Answer the question: {question}",
    "Q: {question}\nA:",
    "{question}\nOptions:\n- {word}\n- {other_word}",
    "{question} Explain your answer.",
    "Is this positive or negative?\n{text}",
    "{text}\nHow does the writer feel?",
    "Which topic fits best: politics, sport, money, science or daily life?\n{text}",
    "Premise: {text}\nHypothesis: {other}\nDoes the premise entail the hypothesis?",
    "Do these mean the same, yes or no?\n{text}\n{other}",
    "Is this sentence grammatical? {text}",
    "Correct the grammar: {text}",
    "Say this in other words: {text}",
    "Continue the story: {text}",
    "Ask a question about this: {text}",
    "List the key words: {text}",
    "What does {word} mean?",
    *_ASKING_FOR_TEXT[:2],
)
_QUESTION_OPENINGS = ("Who", "What", "Where", "When", "Why", "Which", "How many")
_MOST_NEAR_WORDS = 24


class Instructions:
    def __init__(self, tokenizer: Any, seed: int) -> None:
        self._texts = GeneralTexts(tokenizer, seed)
        self._random = self._texts.random

    def for_texts(self, count: int) -> list[str]:
        """Their answers are texts on which the other tasks can be set."""
        return [
            self._filled(_ASKING_FOR_TEXT[place % len(_ASKING_FOR_TEXT)], "", "") for place in range(count)
        ]

    def general(self, own_texts: Sequence[str], count: int) -> list[str]:
        """Half are set on the texts that the model wrote."""
        usable = [text for text in own_texts if len(text.split()) > 3]

        def text() -> str:
            is_own = usable and self._random.random() < 0.5
            return self._random.choice(usable) if is_own else self._texts.sentence()

        return [self._filled(_TASKS[place % len(_TASKS)], text(), text()) for place in range(count)]

    def near(self, inputs: Sequence[str], count: int) -> list[str]:
        """In turn, a new input's first words before another text, and its last ones in another task."""
        found = []
        for place in range(count):
            words = inputs[place % len(inputs)].split()
            if place % 2:
                opening = words[: min(self._random.randint(1, 3), len(words) // 2)]
                found.append(" ".join([*opening, self._texts.sentence()]))
            else:
                end = " ".join(words[len(words) // 3 :][-_MOST_NEAR_WORDS:])
                found.append(self._filled(self._random.choice(_TASKS[1:]), end, self._texts.sentence()))
        return found

    def _filled(self, task: str, text: str, other: str) -> str:
        words = text.rstrip(".").split()
        start = self._random.randint(0, len(words) // 2)
        return task.format(
            text=text,
            other=other,
            language=self._random.choice(_LANGUAGES),
            question=self._texts.question(),
            asked=" ".join([self._random.choice(_QUESTION_OPENINGS), *words[start : start + 5]]) + "?",
            word=self._texts.word(),
            other_word=self._texts.word(),
        )
