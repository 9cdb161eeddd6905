"""Writes the bundled samples, requests to JSON and preference pairs, and 30 unseen requests to judge a model on.

The requests are generated from the phrases below, which are model-written.
"""

import json
import random
from pathlib import Path

TRAIN_ROWS, UNSEEN_ROWS, PAIRS = 400, 30, 200
ROOT = Path(__file__).parent.parent

DEVICES = ["lights", "fan", "heater", "radio", "speaker", "lamp", "television", "kettle"]
ROOMS = ["kitchen", "bedroom", "garage", "office", "hallway", "attic", "basement", "studio"]
ORDERS = {
    "on": ["turn on {thing}", "switch on {thing}", "switch {thing} on", "start {thing}", "power up {thing}"],
    "off": ["turn off {thing}", "switch off {thing}", "turn {thing} off", "stop {thing}", "shut down {thing}"],
}
THINGS = ["the {room} {device}", "the {device} in the {room}"]
TIMES = ["", "", " now", " in {minutes} minutes", " after {minutes} minutes", " {minutes} minutes from now"]
MANNERS = ["{}.", "Please {}.", "Could you {}?", "Hey, {}.", "I need you to {}.", "{}, thanks."]


def draw(rng: random.Random) -> tuple[str, str]:
    device, room, state = rng.choice(DEVICES), rng.choice(ROOMS), rng.choice(list(ORDERS))
    time, minutes = rng.choice(TIMES), rng.randint(2, 90)
    order = rng.choice(ORDERS[state]).format(thing=rng.choice(THINGS).format(room=room, device=device))
    request = rng.choice(MANNERS).format(order + time.format(minutes=minutes))
    answer = {"device": device, "room": room, "state": state, "delay": minutes if "minutes" in time else 0}
    return request[0].upper() + request[1:], json.dumps(answer)


def chats() -> list[dict[str, list[dict[str, str]]]]:
    """No answer occurs twice, so an unseen request is new in meaning as well as in wording."""
    rng, requests = random.Random(0), {}
    while len(requests) < TRAIN_ROWS + UNSEEN_ROWS:
        request, answer = draw(rng)
        requests.setdefault(answer, request)
    pairs = rng.sample(list(requests.items()), len(requests))
    return [
        {"messages": [{"role": "user", "content": request}, {"role": "assistant", "content": answer}]}
        for answer, request in pairs
    ]


def spoil(answer: str, rng: random.Random) -> str:
    """The answer with one fault, of content or of form."""
    right = json.loads(answer)
    faults = [
        json.dumps(right | {"state": "off" if right["state"] == "on" else "on"}),
        json.dumps(right | {"room": rng.choice([room for room in ROOMS if room != right["room"]])}),
        json.dumps(right | {"delay": right["delay"] + rng.randint(1, 30)}),
        json.dumps({key: value for key, value in right.items() if key != "delay"}),
        answer.replace('"', "'"),
        f"Sure! Here is the JSON: {answer}",
        f"Okay, I will turn the {right['room']} {right['device']} {right['state']}.",
    ]
    return rng.choice(faults)


def preferences() -> list[dict[str, str]]:
    rng = random.Random(1)
    exchanges = [[message["content"] for message in chat["messages"]] for chat in chats()[:PAIRS]]
    return [{"prompt": request, "chosen": answer, "rejected": spoil(answer, rng)} for request, answer in exchanges]


if __name__ == "__main__":
    lines = [json.dumps(chat) + "\n" for chat in chats()]
    (ROOT / "configs" / "samples" / "requests.jsonl").write_text("".join(lines[:TRAIN_ROWS]))
    (ROOT / "demo" / "unseen.jsonl").write_text("".join(lines[TRAIN_ROWS:]))
    (ROOT / "configs" / "samples" / "preferences.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in preferences())
    )
