"""Rewards a model for short answers with GRPO, and streams one afterwards: short_answers.py MODEL OUTPUT."""

import sys

import ferrule

THINGS = ["the sky", "grass", "snow", "a ripe banana"]


def brevity(completions: list[str], **_: object) -> list[float]:
    return [-len(completion) / 100 for completion in completions]


def main(model: str, output: str) -> None:
    result = ferrule.train(
        model,
        [{"prompt": f"What colour is {thing}?"} for thing in THINGS],
        output=output,
        stage="grpo",
        reward_funcs=brevity,
        on_step=lambda now: print(f"step {now.step}"),
        batch_size=2,
        num_generations=4,
        max_completion_length=24,
        learning_rate=5e-4,
    )
    with ferrule.load(model, lora=result.output, max_context=1024) as tuned:
        question = [{"role": "user", "content": "What colour is coal?"}]
        tuned.generate(
            question, max_new_tokens=24, temperature=0, on_text=lambda piece: print(piece, end="", flush=True)
        )
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
