"""Texts on no topic in particular, for the models that cannot write their own."""

import random
import re
from typing import Any

_SENTENCES = """
The river floods every spring, so the farmers plant their wheat on higher ground.
A woman in a red coat is waiting for the bus outside the library.
Two children are building a sandcastle while their dog sleeps in the shade.
The committee postponed its vote until the budget had been published.
Water boils at a lower temperature on a mountain than at sea level.
I ordered the blue kettle last week and it arrived with a broken lid.
This was the dullest film that I have seen in years.
We loved the hotel, and the staff could not have been kinder.
The company reported higher profits after opening three factories in Brazil.
Marie Curie was born in Warsaw in 1867 and later moved to Paris.
The goalkeeper saved a penalty in the last minute of the final.
An old man is repairing a bicycle on the pavement.
Bees carry pollen from flower to flower as they gather nectar.
Please restart the computer after the update has been installed.
The treaty ended a war that had lasted for thirty years.
My sister has been learning the violin since she was six.
Heavy snow closed the airport and delayed hundreds of flights.
The patient was given antibiotics and sent home the next day.
Stir the onions over a low heat until they are soft and golden.
A triangle has three sides, and its angles add up to 180 degrees.
The court ruled that the landlord must return the deposit.
Several workers in helmets are standing on a bridge.
The telescope found a planet that circles its star every nine days.
She missed the train because her alarm did not ring.
The novel follows a young sailor who runs away from home.
Prices rose faster than wages for the second year in a row.
The new phone has a brighter screen but a weaker battery.
Lions hunt at night and rest for most of the day.
The president met the leaders of both parties on Tuesday.
A group of friends is singing around a fire on the beach.
The engine loses power when the filter is blocked with dust.
Students must hand in their essays before the end of March.
The museum owns the largest collection of maps in the country.
He apologised for being late and sat down without another word.
The function returns an empty list if no file matches the pattern.
A current through a coil of wire produces a magnetic field.
The village lies twelve miles north of the coast and has 900 inhabitants.
Regular exercise lowers the risk of heart disease.
The band released its first album in 1994 and split up soon after.
Police arrested two men after a robbery at a jeweller's shop.
A girl with long hair jumps into a swimming pool.
The samples were dried, weighed and examined under a microscope.
You should take an umbrella, because it is going to rain.
The temple was built of white stone and rebuilt after an earthquake.
Nobody knew why the lights had gone out.
Tom had eight apples and gave three of them to Anna.
The forest is shrinking as more land is cleared for cattle.
Our teacher told us a funny story about her grandfather.
""".strip().splitlines()

_QUESTIONS = """
What is the capital of Canada?
Who wrote the first dictionary?
Why is the sky blue?
How do I remove a stain from a shirt?
When did the Roman Empire fall?
Where do penguins live?
Which metal conducts heat best?
How many legs does a spider have?
What happened next?
Is it safe to drink sea water?
What causes earthquakes?
Can a cat see in the dark?
""".strip().splitlines()

_CHANGED_SHARE = 0.3  # of a sentence's longer words
_FEWEST_WORDS = 200
_WORD_STARTS = ("▁", "Ġ")


class GeneralTexts:
    """A few dozen sentences, which the words of the model's own vocabulary make as many as are wanted."""

    def __init__(self, tokenizer: Any, seed: int) -> None:
        self.random = random.Random(seed)
        special = set(tokenizer.all_special_ids)
        by_number = sorted((number, token) for token, number in tokenizer.get_vocab().items())
        tokens = [token for number, token in by_number if number not in special]
        starts = [token[1:] for token in tokens if token.startswith(_WORD_STARTS)] or tokens
        words = [word for word in starts if word.isalpha() and len(word) > 3]
        self._words = words if len(words) >= _FEWEST_WORDS else [word for word in starts if word]

    def word(self) -> str:
        """A vocabulary has its common words first, and those are drawn more often."""
        return str(self._words[int(self.random.random() ** 2 * len(self._words))])

    def words(self, least: int, most: int) -> str:
        return " ".join(self.word() for _ in range(self.random.randint(least, most)))

    def sentence(self) -> str:
        return self._varied(self.random.choice(_SENTENCES))

    def question(self) -> str:
        return self._varied(self.random.choice(_QUESTIONS))

    def mixed(self, count: int) -> list[str]:
        """Sentences, questions, short passages and loose words."""
        makers = (
            self.sentence,
            lambda: self.words(2, 12),
            self.sentence,
            self.question,
            lambda: f"{self.sentence()} {self.sentence()}",
            lambda: self.words(8, 24),
        )
        return [makers[place % len(makers)]() for place in range(count)]

    def _varied(self, text: str) -> str:
        share = 2 * _CHANGED_SHARE * self.random.random()
        return re.sub(
            r"\b[a-z]{4,}", lambda old: self.word() if self.random.random() < share else old[0], text
        )
