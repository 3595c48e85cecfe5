"""The tuned kernels round activations, which must cost a real model less than 1% of its perplexity."""

import math

import program
import pytest
from tiny_models import write_jsonl

# Ordinary prose of several kinds, since the large activations that rounding hurts come only with real text.
TEXTS = [
    "The harbour freezes over in January, so the fishing boats are hauled onto the shore before the first snow. "
    "Their owners spend the winter mending nets, scraping hulls and arguing about the price of diesel. By April the "
    "ice has turned grey and soft, and the children are told to stay off it.",
    "To make the soup, soften two onions in butter over a low flame. Add the carrots, a pinch of salt and enough "
    "water to cover them, and simmer for twenty minutes. Blend until smooth, taste it, and serve with fresh bread.",
    "A hash table stores each value in a slot that is computed from its key. When two keys land in the same slot, "
    "the table must either keep a list there or look for another free place. Lookups stay fast as long as the table "
    "is not too full, which is why it grows when about three quarters of its slots are taken.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n"
    "    if len(ordered) % 2 == 1:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n",
    "Dear Ms. Okafor, thank you for your letter of 12 March. We are sorry that the parcel arrived late and that one "
    "of the cups was broken. A replacement left our warehouse this morning, and we have refunded the cost of "
    "delivery. Please let us know if it has not reached you by Friday.",
    "The Moon has no air to carry heat from one place to another, so its surface is hotter than boiling water by day "
    "and colder than any place on Earth by night. Near the poles there are craters whose floors never see the Sun, "
    "and ice may have lain in them for billions of years.",
    "A train leaves the station at nine and travels at 80 kilometres an hour. A second train follows an hour later "
    "at 120 kilometres an hour. It gains 40 kilometres every hour, so it needs two hours to close the gap, and "
    "catches up at noon.",
    '"Did you lock the door?" she asked. He thought about it for a moment, put down the suitcase and walked back up '
    "the hill without a word. The taxi driver turned off the engine and opened his newspaper.",
]


@pytest.mark.parametrize("quantize", ["affine4", "affine8", "mxfp4"])
def test_perplexity_is_that_of_the_same_weights_in_float32(real_model, tmp_path, device, quantize):
    dataset = write_jsonl(tmp_path / "prose.jsonl", [{"text": text} for text in TEXTS])
    # Converted first, so that both runs get the same scales whatever type they compute in.
    model = tmp_path / "model"
    program.result("convert", model=real_model, output=model, quantize=quantize, format="mlx")
    tuned, exact = (
        math.exp(program.result("eval", model=model, dataset=dataset, device=device, dtype=dtype)["loss"])
        for dtype in ("bfloat16", "float32")
    )
    assert tuned == pytest.approx(exact, rel=0.01)
