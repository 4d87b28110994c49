"""What the results pages quote, worked out from the files in results/.

Each function yields rows of a table, as their cells, or phrases.
"""

import collections
import csv
import json

import numpy as np
from scipy import stats

from relpos_jax.metrics import intervals
from tests.docs.pages import ROOT

BY_PAGE = collections.defaultdict(list)


def on(page):
    return lambda function: BY_PAGE[page].append(function) or function


def read(name):
    return json.loads((ROOT / f"results/{name}.json").read_text())


def recorded(name):
    with open(ROOT / f"results/{name}.csv", newline="") as file:
        return list(csv.reader(file))[1:]


def seeds(sweep, variant, metric, group="", name="results"):
    wanted = (group, variant, "finished")
    with open(ROOT / f"results/{sweep}/{name}.csv", newline="") as file:
        rows = [x for x in csv.DictReader(file) if (x["group"], x["variant"], x["state"]) == wanted]
    assert rows, (sweep, variant, group)
    return [float(row[metric]) for row in rows]


def show(estimate, style=".2f"):
    return f"{estimate.mean:{style}} ± {estimate.margin:{style.lstrip('+')}}"


def against(sweep, variant, baseline, metric, group=""):
    pair = (seeds(sweep, name, metric, group) for name in (variant, baseline))
    return "" if variant == baseline else show(intervals.difference(*pair), "+.2f")


def bleu(sweep, variant, baseline, group=""):
    return [
        show(intervals.mean(seeds(sweep, variant, "bleu", group))),
        against(sweep, variant, baseline, "bleu", group),
        against(sweep, variant, baseline, "valid_bleu", group),
        f"{np.mean(seeds(sweep, variant, 'selected.valid_losses.last', group)):.3f}",
    ]


@on("translation")
def bundled():
    for name in ("multi30k", "multi30k_best"):
        run = read(f"{name}/results")
        yield (
            f"`{name}`",
            f"{run['parameters']:,}",
            *(f"{run[x]:.2f}" for x in ("valid_bleu", "bleu", "chrf")),
        )


@on("translation")
def quickstart():
    yield f"{read('quickstart/results')['exact_match']:.1%}"


@on("translation")
def converged():
    for name in ("sinusoidal", "shaw"):
        each = ", ".join(f"{x:.2f}" for x in seeds("converged", name, "bleu"))
        yield f"`{name}`", each, *bleu("converged", name, "sinusoidal")


@on("translation")
def schemes():
    for name in ("xl", "rope", "t5", "shaw", "sinusoidal", "alibi", "learned", "none"):
        yield f"`{name}`", *bleu("schemes", name, "sinusoidal")


@on("translation")
def absolute_relative():
    for group, names in [
        ("en-de", "sinusoidal shaw sinusoidal+shaw"),
        ("en-fr", "sinusoidal shaw"),
    ]:
        for name in names.split():
            yield group, f"`{name}`", *bleu("absolute_relative", name, "sinusoidal", group)


@on("translation")
def clipping():
    for clip in (0, 1, 2, 4, 16, 64):
        yield str(clip), *bleu("clipping", f"k = {clip}", "k = 16")


@on("translation")
def key_value():
    for name in ("both", "keys", "values", "neither"):
        yield name, *bleu("key_value", name, "both")


CONTEXTS = [f"perplexity_{kind}_{x}x" for kind in ("memory", "no_memory") for x in (1, 8)]


@on("language")
def ptb():
    for name in ("xl", "shaw", "alibi", "sinusoidal", "sinusoidal-no-memory"):
        yield f"`{name}`", *(f"{read(f'ptb/{name}')[x]:.1f}" for x in CONTEXTS)


@on("language")
def recent():
    for name in ("shaw", "rope", "inkling", "fire", "forgetting", "windowed rope, none"):
        means = (f"{np.mean(seeds('recent', name, x)):.1f}" for x in CONTEXTS)
        yield name, *means, against("recent", name, "shaw", "perplexity")


@on("language")
def trees():
    runs = {f"`{name}`": read(f"ud_ewt/{name}") for name in ("shaw", "graph", "shaw+graph")}
    yield (
        "Each word's commonest relation",
        *(f"{runs['`shaw`'][f'{x}baseline_accuracy']:.1%}" for x in ("valid_", "")),
    )
    for name, run in runs.items():
        yield name, f"{run['valid_accuracy']:.1%}", f"{run['accuracy']:.1%}"


FIVE = ("none", "t5", "alibi", "sinusoidal", "rope")
OTHERS = ("shaw, clip 2", "shaw, clip 4", "shaw, clip 16", "fire", "forgetting", "inkling")
PROBLEMS = ("copy", "reverse", "copy_same", "scan")


def unseen(variants):
    """Returns the accuracy at unseen lengths, by variant, problem and seed."""
    return np.array(
        [[seeds("length", x, "unseen_accuracy", y) for y in PROBLEMS] for x in variants]
    )


@on("length")
def all_variants():
    scores = unseen(FIVE + OTHERS)
    ranks = stats.rankdata(-scores, axis=0).mean(1)
    for name, row, rank in zip(FIVE + OTHERS, scores.mean(2), ranks, strict=True):
        yield name, *(f"{100 * x:.1f}" for x in row), show(intervals.mean(list(rank)), ".1f")
    low, _, high = np.sort(unseen(["inkling"])[0, 0])
    yield f"from {low:.1%} to {high:.1%}"


@on("length")
def the_papers_five():
    reciprocal = (1 / stats.rankdata(-unseen(FIVE), axis=0)).mean(1)
    yield "Here", *(show(intervals.mean(list(x))) for x in reciprocal)


@on("length")
def scratchpads():
    runs = [(x, y) for x in ("no scratchpad", "icovr", "co") for y in (*FIVE, "shaw")]
    seen, longer = (
        [seeds("length/scratchpad", variant, metric, group)[0] for variant, group in runs]
        for metric in ("seen_accuracy", "unseen_accuracy")
    )
    yield f"at least {min(seen):.1%} up to 3 digits, and at most {max(longer):.1%}"


def median_and_seeds(scores):
    return [f"{100 * x:.0f}" for x in (np.median(scores), *scores)]


@on("addition")
def sums():
    metrics = {
        "1 to 10, as in training": "seen_accuracy",
        **{f"{n:,}": f"accuracy_by_length.{n}" for n in (20, 100, 300, 1000)},
        "1,000, with a shorter operand": "extra_tests.coupled_unequal.1000",
        "1,000, with one carry through all": "extra_tests.coupled_carries.1000",
        "1,000 nines, plus one digit": "extra_tests.coupled_nines.1000",
    }
    for label, metric in metrics.items():
        yield label, *median_and_seeds(seeds("addition", "coupled, shaw, scaled", metric))


def on_the_xeon(name, digits, test="accuracy_by_length"):
    metric = f"{test}.{digits}"
    return seeds("addition/xeon", "coupled, shaw, scaled", metric, name=name)


@on("addition")
def sums_on_another_processor():
    every, easy = [*seeds("addition", "coupled, shaw, scaled", "accuracy_by_length.1000")], []
    for name, label in (("results", "A"), ("older_code", "B")):
        for digits in (100, 1000):
            yield label, f"{digits:,}", *median_and_seeds(on_the_xeon(name, digits))
        unequal = on_the_xeon(name, 1000, "extra_tests.coupled_unequal")
        yield label, "1,000, with a shorter operand", *median_and_seeds(unequal)
        every.extend(on_the_xeon(name, 1000))
        for test in ("carries", "nines"):
            easy.extend(on_the_xeon(name, 1000, f"extra_tests.coupled_{test}"))
    *others, last = (f"{100 * x:.0f}" for x in sorted(every, reverse=True) if x < 1)
    yield f"{every.count(1)} of the {len(every)} runs score 100"
    yield f"the others score {', '.join(others)} and {last}."
    yield f"The lowest score on either is {100 * min(easy):.0f},"


def searched(name):
    """Returns, by length, whether each sum has no error that the search found."""
    found = read(f"addition/xeon/{name}")["worst_by_length"]
    return {int(digits): [x["margin"] >= 0 for x in sums] for digits, sums in found.items()}


@on("addition")
def searched_sums():
    runs = [searched(f"long_sums_seed_{seed}") for seed in range(5)]
    for digits in runs[1]:
        yield f"{digits:,}", *(str(sum(run[digits])) if digits in run else "" for run in runs)
    wrong = sum(round(100 * (1 - x)) for x in on_the_xeon("results", 1000))
    found = sum(searched(f"searched_1000_seed_{seed}")[1000].count(False) for seed in (0, 3, 4))
    yield f"it found an error in {found} of the {wrong} sums"


@on("addition")
def longer_sums():
    found = collections.defaultdict(list)
    for path in sorted(ROOT.glob("results/addition/longer/*.json")):
        found[int(path.name.partition("_")[0])].append(json.loads(path.read_text()))
    for digits, runs in sorted(found.items()):
        yield f"{digits:,}", *median_and_seeds([run["unseen_accuracy"] for run in runs])


@on("addition")
def ablation():
    metrics = ["seen_accuracy", *(f"accuracy_by_length.{n}" for n in (20, 100, 300))]
    for name in ("coupled, shaw, scaled", "no scaling", "learned table", "no coupling"):
        scores = (seeds("addition/ablation", name, metric) for metric in metrics)
        yield name, *(", ".join(median_and_seeds(x)[1:]) for x in scores)


def percent(row, name):
    style = "+.1f" if name == "change" else ".1f"
    low, high = (f"{100 * x:{style}}" for x in row[f"{name}_interval"])
    return f"{100 * row[name]:{style}} ({low} to {high})"


def by_shift(name):
    first, *others = read(f"phase_shift/{name}")["rows"]
    return percent(first, "accuracy"), *(percent(row, "change") for row in others)


@on("phase_shift")
def blimp():
    for name in ("gpt2", "roberta", "bart"):
        yield f"`{read(f'phase_shift/blimp/{name}')['model']}`", *by_shift(f"blimp/{name}")


@on("phase_shift")
def globality():
    rows = read("phase_shift/globality")["rows"]
    first, last = rows[0], rows[-1]
    yield f"from {first['globality']:.3f} to {last['globality']:.3f} at shift {last['shift']}"


@on("phase_shift")
def prompting():
    for task in ("copa", "winogrande", "cola"):
        for shots in (0, 5):
            yield f"`{task}`", str(shots), *by_shift(f"prompting/{task}_{shots}_shot")


@on("phase_shift")
def cola_baseline():
    yield f"{read('phase_shift/prompting/cola_0_shot')['baseline_accuracy']:.0%}"


@on("phase_shift")
def own_models():
    for name in ("learned", "shaw"):
        yield (
            f"`{name}`",
            *(f"{x['perplexity']:.1f}" for x in read(f"phase_shift/own/{name}")["rows"]),
        )


@on("phase_shift")
def agreement():
    return recorded("phase_shift/agreement")


@on("phase_shift")
def retrofit_blimp():
    for kept in ("", "_first_token_kept"):
        for name in ("original", "retrofitted"):
            results = read(f"phase_shift/retrofit/{name}{kept}")
            scores = {row["shift"]: f"{100 * row['accuracy']:.1f}" for row in results["rows"]}
            labels = "All but the first" if kept else "All tokens", str(results["examples"]), name
            yield *labels, *(scores.get(shift, "") for shift in (0, 100, 300, 900, 5000))


@on("phase_shift")
def retrofit_on_more_pairs():
    rows = [
        read(f"phase_shift/retrofit/{name}_4020_pairs")["rows"][0]
        for name in ("original", "retrofitted")
    ]
    before, after = (percent(row, "accuracy") for row in rows)
    yield f"the original has {before} and the retrofitted model {after}"
    yield f"rises from {rows[0]['perplexity']:.0f} to {rows[1]['perplexity']:.0f}"


@on("phase_shift")
def retrofit_perplexity():
    run = read("phase_shift/retrofit/training")
    yield f"took {run['training_seconds'] / 60:.0f} minutes"
    for kind, label in (("no_memory", "In one segment"), ("memory", "In a memory")):
        yield label, *(f"{run[f'perplexity_{kind}_{x}x']:.1f}" for x in (1, 8, 32))


@on("phase_shift")
def without_a_window():
    return recorded("phase_shift/retrofit/without_a_window")


@on("pretrained")
def parity():
    return recorded("pretrained/parity")


def losses(model):
    results = read(f"context/{model}")
    lengths = results["settings"]["lengths"]
    for method in ("sliding", *results["settings"]["methods"]):
        rows = [row for row in results["losses"] if row["method"] == method]
        last = [x["loss"] for x in rows[-1]["by_position"] if x["start"] >= lengths[-2]]
        yield f"`{method}`", *(f"{row['loss']:.2f}" for row in rows), f"{np.mean(last):.2f}"


@on("pretrained")
def pythia():
    return losses("pythia")


@on("pretrained")
def smollm2():
    return losses("smollm2")


@on("pretrained")
def passkeys():
    cells = collections.defaultdict(list)
    for row in read("context/smollm2")["passkeys"]:
        found = f"{row['found']} of {row['trials']} ({row['key_loss']:.2f})"
        cells[f"`{row['method']}`", f"{row['length']:,}"].append(found)
    return [(*labels, *found) for labels, found in cells.items()]


def timed(folder, title):
    """The rows, by name, of each case whose title starts so."""
    cases = (x for x in read(f"{folder}/results")["cases"] if x["title"].startswith(title))
    return [{row["name"]: row for row in case["rows"]} for case in cases]


def mib(row):
    return "" if row["temporary_bytes"] is None else f"{row['temporary_bytes'] / 2**20:,.0f}"


@on("speed")
def attention():
    cases = timed("benchmark", "Attention")
    names = ("Flax, no positions", "shaw", "the paper's form of Shaw", "shaw, keys only")
    for name in (*names, "transformers, Shaw keys only", "t5", "alibi", "rope", "xl"):
        yield name, *(f"{case[name]['ratio']:.2f}" for case in cases), mib(cases[-1][name])


@on("speed")
def whole_models():
    (memory,) = timed("benchmark", "Memory")
    yield f"At 20,480 tokens Shaw attention needs {mib(memory['shaw, length 20480'])} MiB"
    small, base = (case["shaw"]["ratio"] for case in timed("benchmark", "A training step"))
    yield f"takes {small:.2f} times as long as with sinusoids at the Multi30k size, and {base:.2f}"
    ((ours, theirs, _),) = (case.values() for case in timed("benchmark", "Trainer"))
    yield (
        "Training, target tokens a second",
        *(f"{x['tokens_per_second']:,.0f}" for x in (ours, theirs)),
    )
    yield (
        "Share of the peak of matrix products",
        *(f"{x['share_of_peak']:.0%}" for x in (ours, theirs)),
    )
    ((ours, _, _, theirs),) = (case.values() for case in timed("benchmark", "Decoding"))
    yield (
        "Greedy decoding, tokens a second",
        *(f"{x['tokens_per_second']:,.0f}" for x in (ours, theirs)),
    )


@on("speed")
def structure():
    inputs = {
        "Causal": "4,096 tokens, causal",
        "Disentangled": "2,048 tokens",
        "A grid": "4 grids of 32 × 32",
    }
    for title, label in inputs.items():
        (case,) = timed("benchmark_structure", title)
        yield from ((label, name, f"{row['ratio']:.2f}") for name, row in list(case.items())[1:])


@on("speed")
def clipped():
    (case,) = timed("benchmark_structure", "Clipped")
    return [(name, f"{row['ratio']:.2f}", mib(row)) for name, row in case.items()]


@on("speed")
def published_model():
    for processor, dtype in (("EPYC", "float32"), ("Xeon", "float32"), ("Xeon", "bfloat16")):
        folder = f"benchmark_pretrained/{processor.lower()}_{dtype}"
        ratios = (f"{case['rows'][1]['ratio']:.2f}" for case in read(f"{folder}/results")["cases"])
        yield f"[{processor}, {dtype}](../../results/{folder}/report.md)", *ratios


@on("speed")
def positions():
    cases = timed("benchmark_structure", "Given positions")
    yield "Given over default", *(f"{case['given positions']['ratio']:.2f}" for case in cases)


@on("speed")
def compiled():
    return recorded("compiled/memory")


@on("speed")
def reading():
    return recorded("input/reading")


@on("speed")
def streaming():
    return recorded("input/streaming")


def text(item):
    return item if isinstance(item, str) else f"| {' | '.join(item)} |"
