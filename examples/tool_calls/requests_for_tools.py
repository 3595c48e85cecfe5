"""Generates requests that each need one of a few tools, with the call that answers them.

`python requests_for_tools.py COUNT > train.jsonl` writes a data set. Those for testing have other wordings and values.
"""

import json
import random
import sys
from dataclasses import dataclass
from typing import Any

OFFERED = 3  # tools in each request, of which one is right


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameter: str
    # The last quarter of each is kept for testing.
    wordings: tuple[str, ...]
    values: tuple[str, ...]

    def definition(self) -> dict[str, Any]:
        parameters = {"type": "object", "properties": {self.parameter: {"type": "string"}}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


def words(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split("|"))


TOOLS = (
    Tool(
        "get_weather",
        "The weather in a city",
        "city",
        words(
            "What is the weather in {}? | Is it raining in {}? | How warm is it in {} today? | Give me the "
            "forecast for {}. | Do I need a coat in {}? | Tell me the weather for {}. | Will it be sunny in {}? |"
            " What is the temperature in {} now?"
        ),
        words("Oslo | Lima | Cairo | Porto | Denver | Osaka | Lyon | Perth | Quito | Accra | Turin | Dublin"),
    ),
    Tool(
        "stock_price",
        "The price of a company's shares",
        "company",
        words(
            "What is {} trading at? | Show me the share price of {}. | How is the stock of {} doing? | Get a "
            "quote for {}. | What does one share of {} cost? | Are shares of {} up today? | Look up the stock "
            "price for {}. | How much are {} shares worth?"
        ),
        words("Siemens | Nokia | Toyota | Airbus | Nestle | Sony | Shell | Intel | Adobe | Volvo | Philips | Canon"),
    ),
    Tool(
        "set_timer",
        "Starts a timer",
        "duration",
        words(
            "Set a timer for {}. | Wake me in {}. | Start a countdown of {}. | Ring in {}. | I need a timer, {}. "
            "| Alert me after {}. | Count down {} for me. | Put {} on the timer."
        ),
        words(
            "5 minutes | 2 hours | 30 seconds | 45 minutes | 1 hour | 12 minutes | 90 seconds | 8 minutes | 3 "
            "hours | 20 minutes | 15 seconds | 6 hours"
        ),
    ),
    Tool(
        "play_music",
        "Plays music of a genre",
        "genre",
        words(
            "Play some {}. | I want to hear {}. | Put on {}, please. | Start a {} playlist. | Let us listen to "
            "{}. | Find me {} songs. | Can you play {} music? | I would like to listen to some {}."
        ),
        words("jazz | blues | techno | reggae | opera | folk | salsa | funk | soul | disco | punk | tango"),
    ),
    Tool(
        "find_recipe",
        "Finds a recipe for a dish",
        "dish",
        words(
            "How do I cook {}? | Find a recipe for {}. | I want to make {} tonight. | What goes into {}? | Teach "
            "me to prepare {}. | Which ingredients does {} need? | Show me how to make {}. | Do you have a good "
            "{} recipe?"
        ),
        words(
            "risotto | ramen | paella | goulash | pancakes | falafel | lasagna | curry | tacos | chowder | "
            "waffles | pizza"
        ),
    ),
    Tool(
        "define_word",
        "Looks a word up in the dictionary",
        "word",
        words(
            "What does {} mean? | Define {}. | Look up the word {}. | Explain the term {}. | Give me the "
            "definition of {}. | I do not know the word {}. | What is the meaning of {}? | How does the "
            "dictionary define {}?"
        ),
        words(
            "ephemeral | candid | lucid | austere | prudent | tacit | nimble | opaque | zealous | frugal | placid"
            " | terse"
        ),
    ),
)


def make_requests(count: int, *, testing: bool = False) -> list[dict[str, Any]]:
    draw = random.Random(int(testing))

    def pick(choices: tuple[str, ...]) -> str:
        cut = len(choices) * 3 // 4
        return draw.choice(choices[cut:] if testing else choices[:cut])

    records = []
    for _ in range(count):
        offered = draw.sample(TOOLS, OFFERED)
        tool = draw.choice(offered)
        value = pick(tool.values)
        function = {"name": tool.name, "arguments": json.dumps({tool.parameter: value})}
        messages = [
            {"role": "user", "content": pick(tool.wordings).format(value)},
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "call_1", "type": "function", "function": function}],
            },
        ]
        records.append({"messages": messages, "tools": [each.definition() for each in offered]})
    return records


if __name__ == "__main__":
    for record in make_requests(int(sys.argv[1])):
        print(json.dumps(record))
