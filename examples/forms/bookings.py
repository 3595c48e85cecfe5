"""Generates the demo's data: hotel requests in free text, each with the record that a booking form needs."""

import calendar
import datetime
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

INSTRUCTION = 'Reply in JSON with "name", "city", "arrival" (YYYY-MM-DD) and "nights" (a number).'

FIRST_NAMES = """Ada Amir Anna Boris Carla Chen Daniel Dara Elena Emil Farah Felix Grace Hana Hugo Ines Ivan Jamal Julia
Kenji Lena Leo Marco Maya Nadia Noah Olga Omar Paula Priya Rosa Ravi Sara Sven Tariq Tessa Uma Vera Yara Zoe""".split()
LAST_NAMES = """Abbott Adeyemi Bauer Brooks Castro Costa Diaz Dubois Evans Fischer Garcia Gupta Haddad Hansen Ito Jensen
Khan Kowalski Larsen Lopez Meyer Moreau Nakamura Novak Okafor Olsen Park Petrov Quinn Reyes Rossi Santos Singh Tanaka
Turner Varga Walsh Weber Yilmaz Zhang""".split()
CITIES = """Accra, Athens, Austin, Bergen, Berlin, Bogota, Boston, Buenos Aires, Cairo, Cape Town, Chicago, Dublin,
Geneva, Hanoi, Helsinki, Hong Kong, Istanbul, Kyoto, Lagos, Lima, Lisbon, Lyon, Madrid, Manila, Milan, Mumbai, Nairobi,
New York, Oslo, Perth, Porto, Prague, Quito, Riga, San Diego, Seoul, Tallinn, Toronto, Vienna, Zurich"""
DAYS = [datetime.date(2027, 1, 1) + datetime.timedelta(days) for days in range(3 * 365)]
NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]

# `other` is a city where the guest does not want a room.
PHRASINGS = [
    "Hi, this is {name}. I need a room in {city} for {stay} from {day}.",
    "Could you book {stay} in {city}? I arrive on {day}. Thanks, {name}",
    "{name} here. Flying from {other} to {city} on {day}, staying {stay}.",
    "On {day} I get to {city} and would like a bed for {stay}. My name is {name}.",
    "Please reserve a hotel for my colleague {name}: {city}, {stay}, starting {day}.",
    "Any rooms in {city} from {day}? It is for {name}, {stay}.",
    "I live in {other} but will spend {stay} in {city}, checking in on {day}. Regards, {name}",
    "{city} trip, {day}, {stay}. Put it under {name}.",
    "We are sending {name} to {city} for {stay}. The first night is {day}.",
    "Change of plan: {city}, not {other}. {name} arrives {day} and stays {stay}.",
    "For {stay} from {day}, {name} needs somewhere quiet in {city}.",
    "Good morning! {name} is due in {city} on {day} after a visit to {other}. Please book {stay}.",
]

Record = dict[str, str | int]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Form:
    text: str
    record: Record

    def prompt(self) -> str:
        return f"{INSTRUCTION}\n\n{self.text}"

    def as_chat(self) -> str:
        answer = json.dumps(self.record)
        return json.dumps(
            {"messages": [{"role": "user", "content": self.prompt()}, {"role": "assistant", "content": answer}]}
        )


def spell_day(day: datetime.date, draw: random.Random) -> str:
    month = draw.choice([calendar.month_name, calendar.month_name, calendar.month_abbr])[day.month]
    suffix = "th" if day.day in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(day.day % 10, "th")
    number = f"{day.day}{draw.choice(['', suffix])}"
    return draw.choice([f"{number} {month} {day.year}", f"{month} {number}, {day.year}"])


def spell_stay(nights: int, draw: random.Random) -> str:
    if nights == 7 and draw.random() < 0.5:
        return "a week"
    return f"{draw.choice([str(nights), NUMBER_WORDS[nights]])} night{'s' if nights > 1 else ''}"


def make_forms(count: int, unseen: bool, seed: int) -> list[Form]:
    """Every fifth name, city and day is kept for the unseen forms, so remembering an answer cannot score."""
    draw = random.Random(f"{seed} {unseen}")

    def share(values: Sequence[Value]) -> list[Value]:
        return [value for index, value in enumerate(values) if (index % 5 == 0) == unseen]

    forms = []
    for _ in range(count):
        name = f"{draw.choice(share(FIRST_NAMES))} {draw.choice(share(LAST_NAMES))}"
        city, other = draw.sample(share([city.strip() for city in CITIES.split(",")]), 2)
        day, nights = draw.choice(share(DAYS)), draw.randint(1, 10)
        words = {
            "name": name,
            "city": city,
            "other": other,
            "day": spell_day(day, draw),
            "stay": spell_stay(nights, draw),
        }
        record: Record = {"name": name, "city": city, "arrival": day.isoformat(), "nights": nights}
        forms.append(Form(draw.choice(PHRASINGS).format(**words), record))
    return forms
