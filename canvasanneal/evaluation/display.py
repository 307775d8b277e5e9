"""An evaluation as text."""

from typing import Any

from canvasanneal.errors import escape_controls
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.terminal import markdown_table


def describe(record: dict[str, Any]) -> str:
    conditions, results = record["conditions"], record["results"]
    rows = [["Length", "Steps", "Score", "%", "95% interval", "Problems"]]
    notes = []
    if record["left_out"]:
        notes.append(f"{record['left_out']} problems were left out, as too long or as trained on.")
    for result in results:
        canvas = [str(result["length"]), str(result["steps"] or "varies")]
        for name, score in named_scores(result):
            rows.append([*canvas, escape_controls(name), *_cells(score["accuracy"], score, "")])
        if result.get("majority", ...) is None:
            notes.append(
                f"At {result['length']}, there is no majority vote, since some replies have no `extracted` "
                "answer: add --rescore, after giving a task of your own an `extract` method."
            )
        if versus := result.get("versus"):
            rows.append([*canvas, "less the baseline", *_cells(versus["difference"], versus, "+")])
            notes.append(
                f"At {result['length']}, better than {versus['baseline']} on {versus['wins']} problems and "
                f"worse on {versus['losses']} (sign test, p = {versus['p_value']:.3g})."
            )
        if played := result.get("episodes"):
            endings = ", ".join(f"{count} {ending}" for ending, count in played["endings"].items())
            notes.append(
                f"At {result['length']}, an episode had {played['turns']:.1f} turns and "
                f"{played['tool_calls']:.1f} calls, of which {played['failed_calls']:.1f} failed. "
                f"Endings: {endings}."
            )
        if result["cut_off"]:
            notes.append(f"At {result['length']}, {result['cut_off']:.1%} of the replies filled the canvas.")
        if result["ungraded"]:
            remedy = "another --output" if played else "--rescore"
            notes.append(
                f"At {result['length']}, {result['ungraded']} replies could not be graded, and count "
                f"as wrong; their `error` in generations.jsonl says why, and {remedy} tries again."
            )
    model = record["model"]["adapter"] or record["model"]["path"]
    numbers = conditions.get("quantize") or conditions["dtype"]
    title = f"{model} on {conditions['task']['name']}: {numbers}, {describe_decoding(conditions)}"
    return "\n\n".join(filter(None, (title, markdown_table(rows), "\n".join(notes))))


def describe_decoding(conditions: dict[str, Any]) -> str:
    """The ways in which the decoding departs from exact greedy decoding."""
    drawing = ("temperature", "top_p", "top_k") if conditions.get("temperature") else ()
    names = (*drawing, "remasking", "cache", "threshold", "editing_threshold", "entropy_bound")
    usual = {name: getattr(SamplingConfig, name) for name in names}
    changed = [
        f"{name} {conditions[name]}" for name in names if conditions.get(name, usual[name]) != usual[name]
    ]
    return (", ".join(changed) or "greedy") + ", causal" * conditions.get("causal", False)


def named_scores(result: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Every accuracy in one length's result, the main one first."""
    return [
        ("accuracy", result),
        *((f"pass@{k}", score) for k, score in result["pass_at"].items()),
        *([("majority vote", result["majority"])] if result.get("majority") else []),
        *result["categories"].items(),
    ]


def _cells(value: float | None, score: dict[str, Any], sign: str) -> list[str]:
    graded, asked = score.get("graded", score["examples"]), score["examples"]
    problems = str(asked) if graded == asked else f"{graded} of {asked}"
    if value is None:
        return ["not graded", "", problems]
    middle, low, high = (f"{100 * number:{sign}.2f}" for number in (value, *score["interval"]))
    return [middle, f"{low} to {high}", problems]
