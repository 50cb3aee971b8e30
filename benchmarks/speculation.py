"""What prompt lookup gains where a model copies, and loses where it does not: one greedy stream, prefill included."""

import argparse
import statistics
import time

from pypto_serving import LLM, SamplingParams

PASSAGE = (
    "Marta keeps the lighthouse on the north cape. Every morning Marta climbs the ninety steps, wipes the salt from "
    "the glass and writes the weather in a green book. The supply boat comes on Tuesday, if the sea allows, with oil, "
    "flour and letters from her brother in the city. In winter the storms can last a week, and Marta sleeps in a chair "
    "beside the lamp so that she will wake if it stops turning. The fishermen say that no ship has been lost on the "
    "rocks since she came. In summer there are visitors, who ask whether she is lonely. Marta tells them that the "
    "gulls talk all day and the wind talks all night, and that she would be glad of a little quiet."
)
TASKS = {
    "Repeating a passage with edits": (
        f'Rewrite the text, replacing "Marta" with "Helen". Keep every other word.\n\nText: {PASSAGE}'
    ),
    "Free text: a story": "Write a story about a dog who finds a key.",
    "Free text: advice": "Give advice to someone moving to a new city.",
}
PARAMS = SamplingParams(temperature=0, max_tokens=160)


def race(prompt: str, *llms: LLM) -> tuple[list[float], int]:
    """Each engine's seconds, and the reply's length. They take turns by the step, as a machine's pace drifts."""
    for llm in llms:
        llm.reset_prefix_cache()
    streams = {llm: llm.stream_chat([{"role": "user", "content": prompt}], PARAMS) for llm in llms}
    seconds, tokens = dict.fromkeys(llms, 0.0), {llm: [] for llm in llms}
    while streams:
        llm = min(streams, key=lambda llm: len(tokens[llm]))
        started = time.perf_counter()
        if delta := next(streams[llm], None):
            tokens[llm] += delta.token_ids
        else:
            del streams[llm]
        seconds[llm] += time.perf_counter() - started
    if len({tuple(reply) for reply in tokens.values()}) > 1:
        raise SystemExit("Speculation changed a reply.")
    return list(seconds.values()), len(tokens[llm])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="FOLDER_OR_ID")
    parser.add_argument("--num-speculative-tokens", type=int, default=8, metavar="N", help="Default: 8.")
    parser.add_argument("--repeats", type=int, default=7, metavar="N", help="Default: 7.")
    arguments = parser.parse_args()
    with (
        LLM(arguments.model, backend="cpu") as plain,
        LLM(arguments.model, backend="cpu", num_speculative_tokens=arguments.num_speculative_tokens) as drafting,
    ):
        print("| Task | Tokens | Speed-up | Lowest to highest |\n|---|---|---|---|")
        for task, prompt in TASKS.items():
            ratios = []
            for _ in range(arguments.repeats):
                (plain_seconds, drafting_seconds), count = race(prompt, plain, drafting)
                ratios.append(plain_seconds / drafting_seconds)
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"| {task} | {count} | {statistics.median(ratios):.2f}x | {spread} |")


if __name__ == "__main__":
    main()
