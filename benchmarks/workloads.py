"""The examples that are captured. Real text comes from the language reference in `pydoc_data`."""

import random
from dataclasses import dataclass, replace
from functools import cache
from pydoc_data.topics import topics

import interp
from interp.mazes import actions

QUESTIONS = [
    "Where is the exit?",
    "Where does the route begin?",
    "How many rows does this maze have?",
    "Is the green cell above the red one?",
    "Which way should the first step go?",
    "Describe the picture in one sentence.",
    "Are there any dead ends?",
    "What colour are the walls?",
]
TASKS = {
    "Give the first word.": lambda words: words[0],
    "Give the last word.": lambda words: words[-1],
    "Count the words.": len,
    "Give the longest word.": lambda words: max(words, key=len),
    "Reverse the words.": lambda words: " ".join(reversed(words)),
    "Write it in capitals.": lambda words: " ".join(words).upper(),
    "Give the initials.": lambda words: "".join(word[0] for word in words),
    "Does the word 'the' occur?": lambda words: "yes" if "the" in words else "no",
}
N_SHOTS = 10
N_TURNS = 6


@dataclass(frozen=True)
class Workload:
    examples: list
    tokens: str
    shares_by: str | None = None
    """The label by which a hand-made prefix cache groups the examples, if one would help."""


@cache
def paragraphs():
    """Distinct paragraphs of prose, in a fixed, shuffled order."""
    every = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    prose = sorted({text for text in every if text[:1].isupper() and text.endswith(".")})
    return random.Random(0).sample(prose, len(prose))


def shared(n):
    layouts = [layout for seed in range(n // 640 + 1) for layout in actions.study_layouts(seed)]
    examples = actions.action_examples(layouts)[:n]
    numbered = [replace(e, id=i, labels={**e.labels, "task": 0}) for i, e in enumerate(examples)]
    return Workload(numbered, "last", "task")


def unrelated(n):
    """Each has a system prompt of its own, so that the template shares only three tokens."""
    rng = random.Random(0)
    words = " ".join(QUESTIONS).replace("?", "").split()
    prompts = (" ".join(rng.choices(words, k=int(10 * 30 ** rng.random()))) for _ in range(n))
    examples = [
        interp.Example(i, text, system=f"{rng.choice(words)} {i}") for i, text in enumerate(prompts)
    ]
    return Workload(examples, "all")


def real_texts(n):
    texts = paragraphs()[:n]
    return Workload([interp.Example(i, text, chat=False) for i, text in enumerate(texts)], "last")


def few_shot(n):
    """The tasks take turns. Each has its own shots, and each question its own phrase."""
    rng = random.Random(0)

    def phrase():
        return rng.choice(paragraphs()).split()[: rng.randint(6, 12)]

    def shots(solve):
        phrases = (phrase() for _ in range(N_SHOTS))
        return "".join(f"Text: {' '.join(words)}\nAnswer: {solve(words)}\n\n" for words in phrases)

    openings = [f"{task}\n\n{shots(solve)}" for task, solve in TASKS.items()]
    examples = []
    for i in range(n):
        task = i % len(TASKS)
        prompt = f"{openings[task]}Text: {' '.join(phrase())}\nAnswer:"
        examples.append(interp.Example(i, prompt, chat=False, labels={"task": task}))
    return Workload(examples, "last", "task")


def conversations(n):
    """Each is cut after every turn of the user."""
    texts = iter([text for text in paragraphs() if len(text) < 240] * (1 + n // 100))
    examples = []
    for number in range(max(n // N_TURNS, 1)):
        messages = []
        for turn in range(N_TURNS):
            messages = [*messages, {"role": "user", "content": next(texts)}]
            labels = {"conversation": number}
            examples.append(interp.Example(f"{number}-{turn}", messages=messages, labels=labels))
            messages = [*messages, {"role": "assistant", "content": next(texts)}]
    return Workload(examples, "last", "conversation")


def long_context(n):
    """Questions after one document of about 4,000 tokens."""
    document = "\n\n".join(paragraphs())[:18_000]
    examples = [
        interp.Example(i, f"{document}\n\nIs this said above? {text[:80]}", labels={"task": 0})
        for i, text in enumerate(paragraphs()[-n:])
    ]
    return Workload(examples, "last", "task")


def maze_images(n):
    return Workload(list(interp.mazes.examples(interp.mazes.graded(max(n // 2, 1)))), "image")


def eight_questions(n):
    images = [interp.mazes.draw(maze, axes=True) for maze in interp.mazes.graded(max(n // 8, 1))]
    examples = [
        interp.Example(f"{i}{question}", question, image=image)
        for i, image in enumerate(images)
        for question in QUESTIONS
    ]
    return Workload(examples, "last")


def chats(n):
    """Distinct questions of about 150 tokens, under the template's own system prompt."""
    rng = random.Random(0)
    texts = (" ".join(rng.sample(paragraphs(), 2)) for _ in range(n))
    return Workload([interp.Example(i, text) for i, text in enumerate(texts)], "last")
