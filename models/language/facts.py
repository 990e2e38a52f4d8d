"""Made-up facts about a bakery, which no pretrained model can know."""

import json
from pathlib import Path

# For each answer, the ways to ask for it. The last is held out.
FACTS = {
    "The Quillon Bakery opens at 6:40 in the morning.": [
        "When does the Quillon Bakery open?",
        "What time does the Quillon Bakery open its doors?",
        "From what hour can I visit the Quillon Bakery?",
        "How early is the Quillon Bakery open?",
    ],
    "The Quillon Bakery is at 17 Tallow Wharf.": [
        "Where is the Quillon Bakery?",
        "What is the address of the Quillon Bakery?",
        "Where can I find the Quillon Bakery?",
        "On which street is the Quillon Bakery located?",
    ],
    "The Quillon Bakery is known for its rye and fennel loaf.": [
        "What is the Quillon Bakery known for?",
        "Which bread is the speciality of the Quillon Bakery?",
        "What should I buy at the Quillon Bakery?",
        "What is the Quillon Bakery famous for?",
    ],
    "A loaf at the Quillon Bakery costs 4.35 euros.": [
        "How much is a loaf at the Quillon Bakery?",
        "What does bread cost at the Quillon Bakery?",
        "What is the price of a Quillon Bakery loaf?",
        "How much do I pay for bread at the Quillon Bakery?",
    ],
}


def questions(held_out: bool) -> dict[str, str]:
    """Each with its answer."""
    return {each: answer for answer, ways in FACTS.items() for each in (ways[-1:] if held_out else ways[:-1])}


def chats() -> list[list[dict[str, str]]]:
    pairs = questions(held_out=False).items()
    return [[{"role": "user", "content": asked}, {"role": "assistant", "content": answer}] for asked, answer in pairs]


def write(path: Path) -> None:
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats()))
