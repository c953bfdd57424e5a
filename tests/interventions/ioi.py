"""Indirect-object sentences, after Wang et al. (2022), in pairs that differ in the repeated name."""

import random

import interp

_NAMES = [
    "Mary",
    "John",
    "Tom",
    "Anna",
    "Paul",
    "Kate",
    "Mark",
    "Lucy",
    "Peter",
    "Sarah",
    "James",
    "Emma",
    "David",
    "Laura",
    "Sam",
    "Alice",
]
_SENTENCES = [
    "After {} and {} walked to the {}, {} passed the {} to",
    "While {} and {} waited at the {}, {} handed a {} to",
    "Once {} and {} got to the {}, {} offered the {} to",
]
_PLACES = ["park", "office", "station", "beach", "market"]
_THINGS = ["ball", "book", "key", "ticket", "bag"]


def pairs(n):
    """The sources, their counterfactuals, and each pair's answers."""
    rng = random.Random(0)
    sources, intos, answers = [], [], []
    for number in range(n):
        receiver, giver = rng.sample(_NAMES, 2)
        first, second = (receiver, giver) if number % 2 else (giver, receiver)
        sentence, place, thing = map(rng.choice, (_SENTENCES, _PLACES, _THINGS))
        for examples, name in ((sources, giver), (intos, receiver)):
            text = sentence.format(first, second, place, name, thing)
            examples.append(interp.Example(f"{number}-{name}", text))
        answers.append((f" {receiver}", f" {giver}"))
    return sources, intos, answers
