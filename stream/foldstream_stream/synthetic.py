"""A synthetic feed of customers' posts, made from templates. It is for the demo and the tests."""

import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

_THINGS = ("delivery", "app", "refund", "support team", "new update", "checkout", "battery", "price")
_TEMPLATES = {
    "negative": (
        "the {} is terrible",
        "so tired of this awful {}",
        "worst {} ever, never again",
        "{} broke again",
    ),
    "neutral": (
        "question about the {}",
        "where do I find the {}?",
        "any news on the {}?",
        "is the {} on Monday?",
    ),
    "positive": (
        "love the {}",
        "thanks, the {} was great",
        "really happy with the {}",
        "wonderful {}, well done",
    ),
}
# Said in any mood, so only the user's history can tell.
_AMBIGUOUS = ("well, that was some {}", "the {} again", "so that is the {} then")
_OPENINGS = ("", "", "@shop ", "honestly ", "today: ")
_ENDINGS = ("", "", "!", " #shop", " http://example.com/p")
_START = datetime(2026, 1, 5, tzinfo=UTC)
COLUMNS = [
    "--text=text",
    "--label=mood",
    "--user=user",
    "--time=time",
    "--id=id",
    "--meta=followers",
    "--meta=client",
]


def posts(count: int, seed: int = 0, first: int = 0, users: int = 60) -> Iterator[dict[str, Any]]:
    """In time order. Each user has a usual mood."""
    draw, moods = random.Random(seed), list(_TEMPLATES)
    for number in range(first, first + count):
        user = draw.randrange(users)
        mood = moods[user % len(moods)] if draw.random() < 0.8 else draw.choice(moods)
        body = draw.choice(_AMBIGUOUS if draw.random() < 0.25 else _TEMPLATES[mood]).format(
            draw.choice(_THINGS)
        )
        yield {
            "id": str(10**18 + number),
            "user": f"u{user}",
            "time": (_START + timedelta(minutes=number)).isoformat(),
            "followers": draw.choice((None, 10 + user**2)),
            "client": draw.choice(("web", "phone", None)),
            "text": draw.choice(_OPENINGS) + body + draw.choice(_ENDINGS),
            "mood": mood,
        }
