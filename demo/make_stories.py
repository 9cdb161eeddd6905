"""Write the bundled sample of plain text: small stories put together from model-written phrases.

    python demo/make_stories.py > configs/samples/stories.jsonl

A story keeps its hero, object and place throughout, so a model must attend to its start to finish it.
"""

import json
import random

HEROES = ["fox", "owl", "mouse", "rabbit", "badger", "otter", "goat", "frog", "crow", "duck", "turtle", "beetle"]
TRAITS = ["small", "old", "curious", "sleepy", "brave", "quiet", "hungry", "clever"]
PLACES = ["river", "hill", "mill", "orchard", "bridge", "pond", "barn", "meadow"]
THINGS = ["key", "bell", "apple", "ribbon", "lantern", "map", "spoon", "drum", "basket", "coin"]
SENTENCES = [
    ["A {trait} {hero} lived by the {place}.", "By the {place} there was once a {trait} {hero}."],
    ["One morning the {hero} found a lost {thing}.", "One night the {hero} saw a shiny {thing} in the grass."],
    ["The {hero} carried the {thing} to the {friend}.", "The {hero} asked the {friend} about the {thing}."],
    ['"That is my {thing}," said the {friend}.', '"I have looked for that {thing} all week," said the {friend}.'],
    ["The {friend} thanked the {trait} {hero}.", "The {friend} baked a cake for the {trait} {hero}."],
    ["Then they walked back to the {place}.", "From that day on, they met at the {place}."],
]

if __name__ == "__main__":
    draw = random.Random(0)
    for _ in range(600):
        hero, friend = draw.sample(HEROES, 2)
        words = {"trait": draw.choice(TRAITS), "place": draw.choice(PLACES), "thing": draw.choice(THINGS)}
        text = " ".join(draw.choice(options).format(hero=hero, friend=friend, **words) for options in SENTENCES)
        print(json.dumps({"text": text}))
