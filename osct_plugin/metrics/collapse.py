"""Noticing that RL has learned to please a user's function with texts that no one would want."""

import math

from osct_plugin.history import History, logged_name


def find_collapse(history: History) -> str | None:
    """A warning, if a function's score has risen in training while the validation texts have fallen apart."""
    updates, validations = history.records["train"], history.records["valid"]
    if len(updates) < 2 or len(validations) < 2:
        return None
    names = [*map(logged_name, history.run.get("functions", []))]
    risen = [name for name in names if updates[-1].get(name, 0) > updates[0].get(name, math.inf)]
    first, last = validations[0], validations[-1]
    signs = [
        f"{title} {first[name]:.0f} to {last[name]:.0f}"
        for name, title in (
            ("cider", "CIDEr fell from"),
            ("distinct", "the percent of different texts fell from"),
        )
        if name in first and last[name] < first[name] / 2
    ]
    if last.get("repeated_trigrams", 0) > 2 * first.get("repeated_trigrams", 0) + 20:
        signs.append(f"{last['repeated_trigrams']:.0f}% of trigrams are repeats")
    if not (risen and signs):
        return None
    return f"The reward {' and '.join(risen)} rose while the texts collapsed: {', and '.join(signs)}."


REMEDY = "In a new run, give cider more weight in --reward, or make the function punish such texts."
