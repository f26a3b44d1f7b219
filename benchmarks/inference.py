"""How often `infer_settings` has the true settings in its ranges, and how wide those are."""

import math
import random
import time
import warnings
from statistics import median

import decodekit as dk
from benchmarks import common as c

TRIALS = 40
PROMPTS = ["The old lighthouse keeper", "In a surprising turn,", "The committee met on Tuesday to"]


def random_settings(rng: random.Random) -> dict[str, float]:
    return {
        "temperature": round(rng.uniform(0.5, 1.3), 2),
        "top_k": rng.choice([0, 0, 20, 40, 100]),
        "top_p": rng.choice([1, 1, 0.8, 0.9, 0.95]),
        "min_p": rng.choice([0, 0, 0, 0.05, 0.1]),
        "repetition_penalty": rng.choice([1, 1, 1.05, 1.1]),
    }


def run() -> None:
    model, rng = dk.load(c.DISTILGPT2), random.Random(8)
    covered, widths, ratios, counts = 0, [], [], []
    for seed in range(TRIALS):
        settings, start = random_settings(rng), time.perf_counter()
        size = {"max_new_tokens": 52, "num_return_sequences": 20, "max_trace_bytes": 2**30}
        with warnings.catch_warnings(action="ignore"):  # some settings are inert
            trace = dk.generate(
                model, rng.choice(PROMPTS), do_sample=True, seed=seed, **size, **settings
            )
        written = time.perf_counter()
        result = dk.infer_settings(trace)
        ratios.append((time.perf_counter() - written) / (written - start))
        truth = settings | {"top_k": settings["top_k"] or math.inf}
        covered += all(low <= truth[name] <= high for name, (low, high) in result.ranges.items())
        low, high = result.ranges["temperature"]
        widths.append(round((high - low) / 2, 3))
        counts.append(result.tokens)
        model.clear_cache()
    c.table(f"Inferred settings, distilgpt2, {TRIALS} random settings", "Measure", "Result")
    c.row("Tokens, median", f"{median(counts):.0f}")
    c.row("All five true values in their ranges", f"{covered} of {TRIALS}")
    c.row("Temperature within ±0.15", f"{sum(w <= 0.15 for w in widths)} of {TRIALS}")
    c.row("Its half-width, median and largest", f"{median(widths):.2f}, {max(widths):.2f}")
    c.row("Time, against sampling the text in one batch", f"{median(ratios):.2f}×")
