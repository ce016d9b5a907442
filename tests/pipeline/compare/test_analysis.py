import re

import numpy as np
import pytest
from markdown import markdown as to_html

from data_prep.errors import InputError
from networks import list_networks
from pipeline.compare.analysis import RunResult, analyze_results
from pipeline.compare.examples import select_examples
from pipeline.compare.presets import PRESETS, parse_architectures
from pipeline.compare.tables import build_tables, format_latex, format_markdown
from pipeline.metrics import score_case

MARKUP_LABEL = "<b>a|b</b> *50%* & \\input{x}_ $\n# [c](d)"


def make_result(network, lengths, seed=0, labels=("tumour",)):
    """A run that segments ``lengths[i]`` of patient i's 10 voxels."""
    line = np.arange(10).reshape(1, 1, 10)
    rows = [
        {"case": f"c{index}", "patient": f"p{index}", "status": "scored"}
        | score_case(line < length, line < 10, spacing=(1, 1, 1), label_names={1: label})[0]
        for index, length in enumerate(lengths)
        for label in labels
    ]
    cost = {"hardware": "", "width": 8, "parameters": 10**6, "gflop": 1.0, "steps": 50, "training_seconds": 9.0}
    return RunResult(network=network, seed=seed, fold=None, rows=rows, inference_seconds=[9, 1, 1], history={}, **cost)


def test_verdicts_follow_the_corrected_test_and_cases_pair_by_name():
    base = np.tile([3, 8], 4)
    runs = [
        make_result("a", base),
        make_result("b", base + 1),
        make_result("c", base - 1),
        make_result("d", base[::-1]),
    ]
    runs[1].rows.reverse()
    rows = analyze_results(runs, "abcd")
    assert [row.get("verdict") for row in rows] == [None, "better", "worse", "undecided"]
    assert (rows[1]["p"], rows[1]["p_holm"]) == pytest.approx((2 / 256, 6 / 256))
    assert rows[1]["difference"] == pytest.approx(rows[1]["dice"] - rows[0]["dice"])
    assert rows[0]["dice"] == pytest.approx(np.mean(2 * base / (base + 10)))
    assert rows[0]["inference_seconds"] == 1


def test_a_difference_that_one_seed_reverses_is_undecided():
    runs = [
        make_result(name, [length] * 8, seed)
        for name, seed, length in (("a", 0, 5), ("a", 1, 5), ("b", 0, 10), ("b", 1, 4))
    ]
    _, row = analyze_results(runs, "ab")
    assert row["p_holm"] == pytest.approx(2 / 256)
    assert row["verdict"] == "undecided"
    assert row["dice_sd_between_seeds"] == pytest.approx((1 - 8 / 14) / 2**0.5)


def test_label_names_are_escaped_in_markdown_and_latex():
    tables = build_tables(
        analyze_results(
            [make_result(name, [4, 5], labels=("plain", MARKUP_LABEL)) for name in ("a_net", "b")], ["a_net", "b"]
        )
    )
    page = to_html(format_markdown([], tables), extensions=["tables"])
    assert len(re.findall("<th[ >]", page.split("</table>")[0])) == len(tables[0].cells[0])
    assert not re.search("<(b|em|a|h1)[ >]", page)
    assert "a_net" in page
    source = format_latex([MARKUP_LABEL], tables)
    assert r"\input" not in source
    assert not re.search(r"(?<!\\)[%$#_]", source.partition("\n")[2])
    assert r"a\_net" in source


def test_examples_are_ranked_over_all_networks_and_contain_a_label():
    rows = make_result("a", [1, 2, 3, 4, 5, 6, 7, 8, 9]).rows + make_result("b", [10, 1, 2, 3, 4, 6, 7, 8, 9]).rows
    rows.append({"case": "healthy", "dice": 1.0, "true_positives": 0, "false_negatives": 0})
    assert list(select_examples(rows).items()) == [
        ("c8", "Best"),
        ("c6", "Upper quartile"),
        ("c4", "Median"),
        ("c3", "Lower quartile"),
        ("c1", "Worst"),
    ]


def test_the_presets_name_every_network_of_the_papers():
    assert sorted([*parse_architectures(",".join(PRESETS)), "light_unet"]) == sorted(list_networks())


@pytest.mark.parametrize(("text", "message"), [("unet,dpunte", "Did you mean dpunet"), ("unet,unet", "two networks")])
def test_an_invalid_architecture_list_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        parse_architectures(text)
