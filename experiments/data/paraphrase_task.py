"""The built-in task `paraphrase`, whose questions share no content word with their document.

A fact names a person by an occupation and a city. Its question uses a synonym and the nationality.
"""

import functools
import itertools
import random
from typing import NamedTuple

from experiments.data.example import Example, Passage

_OCCUPATIONS = {  # The word in the fact, and the word in the question.
    **{"physician": "doctor", "attorney": "lawyer", "chef": "cook", "aviator": "pilot", "novelist": "writer"},
    **{"vocalist": "singer", "schoolmaster": "teacher", "mariner": "sailor", "constable": "policeman"},
    **{"reporter": "journalist", "clergyman": "priest", "infantryman": "soldier", "chauffeur": "driver"},
    **{"pupil": "student", "burglar": "thief", "magistrate": "judge", "angler": "fisherman", "monarch": "king"},
    **{"hairdresser": "barber", "woodworker": "carpenter", "bookkeeper": "accountant", "illusionist": "magician"},
    **{"mailman": "postman", "ballerina": "dancer", "researcher": "scientist", "cosmonaut": "spaceman"},
    **{"interpreter": "translator", "custodian": "janitor", "merchant": "trader", "coder": "programmer"},
    **{"sprinter": "runner", "rancher": "farmer"},
}
_CITIES = {  # The city in the fact, and the nationality in the question.
    **{"Paris": "French", "Rome": "Italian", "Berlin": "German", "Madrid": "Spanish", "Tokyo": "Japanese"},
    **{"Beijing": "Chinese", "Moscow": "Russian", "Athens": "Greek", "Cairo": "Egyptian", "Dublin": "Irish"},
    **{"Lisbon": "Portuguese", "Oslo": "Norwegian", "Stockholm": "Swedish", "Warsaw": "Polish", "Vienna": "Austrian"},
    **{"Amsterdam": "Dutch", "Istanbul": "Turkish", "Seoul": "Korean", "Mumbai": "Indian", "Toronto": "Canadian"},
    **{"Sydney": "Australian", "Zurich": "Swiss", "Havana": "Cuban", "Bangkok": "Thai", "Nairobi": "Kenyan"},
}
_NAME_PARTS = (
    ("Bal", "Cor", "Dal", "Fen", "Gar", "Hol", "Kel", "Lor", "Mel", "Ren"),
    ("ba", "de", "di", "ko", "la", "mi", "no", "ra", "ti", "ve"),
    ("ck", "dor", "lin", "mont", "nd", "rt", "sk", "ton", "th", "x"),
)
QUESTION_COUNT = len(_OCCUPATIONS) * len(_CITIES)


class _Person(NamedTuple):
    occupation: str
    city: str


@functools.lru_cache(maxsize=1)
def _assign_names(seed: int) -> dict[_Person, str]:
    """Give every person a unique name, and return them in the order of the questions."""
    rng = random.Random(f"paraphrase/{seed}")
    people = rng.sample(list(itertools.starmap(_Person, itertools.product(_OCCUPATIONS, _CITIES))), QUESTION_COUNT)
    names = rng.sample(list(map("".join, itertools.product(*_NAME_PARTS))), QUESTION_COUNT)
    return dict(zip(people, names, strict=True))


def generate_example(index: int, seed: int) -> Example:
    """Generate question `index`, which is below `QUESTION_COUNT`, with its fact and five distractors.

    The six facts pair two occupations with three cities, so both words of the question are needed and no frequency
    reveals the gold fact. A person has one name for each `seed`, so any questions can share a document.
    """
    names = _assign_names(seed)
    person = list(names)[index]
    rng = random.Random(f"paraphrase/{seed}/{index}")
    occupations = [person.occupation, rng.choice([other for other in _OCCUPATIONS if other != person.occupation])]
    cities = [person.city, *rng.sample([other for other in _CITIES if other != person.city], 2)]
    gold, *distractors = (
        f"The {occupation} from {city} is called {names[_Person(occupation, city)]}."
        for city, occupation in itertools.product(cities, occupations)
    )
    passages = [Passage("", gold, gold=True, labelled=((0, len(gold)),)), *(Passage("", fact) for fact in distractors)]
    question = f"What is the name of the {_CITIES[person.city]} {_OCCUPATIONS[person.occupation]}?"
    return Example(question, (names[person],), tuple(passages))
