"""An answer is one value, or it is wrong: the same cases for each task and checker that reads numbers."""

import random
from fractions import Fraction

import pytest

from canvasanneal.errors import InputError
from canvasanneal.tasks.base import Example
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.data.row import DataRow
from canvasanneal.tasks.loading import build_task

SCORERS = {
    "gsm8k": build_task(TaskConfig("gsm8k")),
    "math": build_task(TaskConfig("math")),
    **{f"{name} checker": build_task(TaskConfig("custom", checker=name)) for name in ("number", "math")},
}
NUMERIC, SYMBOLIC = ["gsm8k", "number checker"], ["math", "math checker"]


def example_of(task, gold, question="?"):
    return task.parse(DataRow({"question": question, "answer": gold}, "here"))


def misjudged(task, gold, right, wrong, question="?"):
    """The answers whose reward or verdict is not the expected one. A bar with spaces parts them."""
    example, faults = example_of(task, gold, question), []
    assert task.is_correct(task.solution(example), example)
    for expected, answers in ((True, right), (False, wrong)):
        for answer in filter(None, answers.split(" | ")):
            for stated in [answer] if "boxed" in answer else [answer, rf"\boxed{{{answer}}}"]:
                reply = f"<reasoning>\nIt may be {gold}\n</reasoning>\n<answer>\n{stated}\n</answer>"
                if {task.is_correct(reply, example), task.reward(reply, example)["correct"] > 0} != {
                    expected
                }:
                    faults.append(stated)
    return faults


# A gold answer, right answers and wrong ones.
EVERYWHERE = [
    (
        "18",
        r"+18 | 18. | 18.00 | 018 | **18** | __18__ | `18` | $18$ | \(18\) | \textbf{18} | (18)",
        "1 8 | 1,8",
    ),
    ("18", "１８ | ١٨ | १८ | 𝟏𝟖 | 1\u200b8", "18² | 18½ | 18₈ | √18 | 18π | 18万 | 18‰"),
    (
        "18",
        r"\$18 | $18 | €18 | 18 € | 18 dollars | 18 USD",
        r"-\$18 | $-18 | $18m | 18k | 18 K | 18M | 18bn",
    ),
    (
        "18",
        r"18 cm | 18cm | 18 m | 18\text{m} | 18\,\mathrm{cm}^2 | 18 m² | 18 km/h | 18 square feet",
        "18x | 18 xy",
    ),
    (
        "18",
        r"18% | 18\% | 18 percent | 18^\circ | 18° | 18℃ | 18 degrees",
        r"18^2 | 18^{\circ}30' | 18:30 | 18:1x",
    ),
    ("18", "", r"- 18 | –18 | −18 | -\,18 | negative 18 | minus 18 | \pm 18 | ±18 | 18- | 18+ | x - 18"),
    (
        "18",
        r"\frac{36}{2} | 36/2",
        r"\sqrt{18} | 18\pi | 18! | 18+18 | 18*18 | \frac{18}{x} | 18/x | 18i | x18",
    ),
    (
        "18",
        "",
        r"\log 18 | sqrt(18) | ln 18 | e^{18} | 18 pi | 18 squared | half of 18 | twice 18",
    ),
    (
        "18",
        "",
        r"18 million | 18\text{ million} | 18 thousand | 18 dozen | 18 and a half | 18 times x | 18...",
    ),
    (
        "18",
        r"x = 18 | x_1=18 | 9 \times 2 = 18 | x \approx 18 | The answer is 18. | Answer: 18",
        "17=18 | 2x=18",
    ),
    (
        "18",
        "",
        r"x != 18 | x \neq 18 | x ≠ 18 | x > 18 | x >= 18 | x \le 18 | <18 | -x = 18 | 9+8=18 | \not= 18",
    ),
    ("18", "", "not 18 | It isn't 18 | more than 18 | 18 or more | 18? | It cannot be 18 | 18 is not right"),
    (
        "18",
        "",
        r"17 or 18 | 18, 19 | 17-18 | 18 to 19 | 18 or nineteen | 18\text{ or 19} | x=17 or x=18 | 18 18",
    ),
    ("5", r"\boxed{5} \boxed{5} | \boxed{5.0}, so \boxed{5} | 2 + 3 is \boxed{5} eggs. | **\boxed{5}**", ""),
    (
        "5",
        r"\boxed{\boxed{5}} | \boxed{5",
        r"\boxed{2} or \boxed{5} | \boxed{5} or \boxed{2} | \boxed{2}\boxed{5}",
    ),
    (
        "5",
        "",
        r"2 or \boxed{5} | $\boxed{5}$ or 2 | 2, \boxed{5} | \boxed{5}, 2 | not \boxed{5} | -\boxed{5}",
    ),
    (
        "5",
        "",
        r"\boxed{5} million | \boxed{5}+1 | \boxed{5}\pi | \sqrt{\boxed{5}} | \boxed{2+\boxed{5}} | 5e5",
    ),
    ("-18", r"–18 | − 18 | -\,18 | -\$18 | \$-18 | negative 18 | x = -18", "18 | --18 | x - 18 | 18-"),
    ("5", "", r"-\$\boxed{5} | -$\boxed{5}$ | $-\,\boxed{5}$ | -(\boxed{5}) | 0.\boxed{5} | \pi\boxed{5}"),
    ("5", "", r"\boxed{5}.5 | \boxed{5}½ | \boxed{5}e3 | \boxed{5}_8 | \boxed{5}\,\pi | \boxed{5} + x"),
    ("5", "", r"\boxed{5}:30 | \boxed{5} to 6 | \boxed{5}; 6"),
    ("5", r"5 N | 5\text{ J} | 5\,\mathrm{V} | 5 Pa", "5N | 5 n | 5 N x"),
    ("-5", r"-\$\boxed{5} | -$\boxed{5}$", ""),
    ("-18", r"-(18) | \text{-}18 | －18", "-(-18) | anything but -18"),
    (
        "18",
        "The two boys have 18 apples | 18 apples for the three kids | 18 (eighteen) | 18 eggs are not sold | "
        "18 wrong answers | No, it is 18 | She needs at least 18 buses | 18 hours, for two people",
        "18 and a quarter | 18 and one third | 18 and up | 18 apples or 19 apples | 3 hours 18 minutes",
    ),
    (
        "18",
        r"\boxed{18} dollars in 7 days | After 3 weeks he has \boxed{18} | 18, so \boxed{18} | "
        r"\boxed{18} = 2 * 9 | \boxed{18}{18} | It is 1\boxed{18}",
        r"x > \boxed{18} | x \le \boxed{18} | $x \geq$ $\boxed{18}$ | \boxed{18} < x | "
        r"more than \boxed{18} | "
        r"half of \boxed{18} | twice \boxed{18} | \sin \boxed{18} | \boxed{18}! | \boxed{18} plus 3 | "
        r"\boxed{18} times 2 | 17 \boxed{18} 19 | 17 \boxed{18} | \boxed{18} 19 | between 5 and \boxed{18} | "
        r"\boxed{18}. No wait, the answer is 20. | \boxed{18} cats and 19 cats | 2 \times \boxed{18}",
    ),
    ("12", "", r"\frac12 | 1 2 | 1\,2 | 1/2"),
    ("2", "", "2^2 | 2½ | 2:30 pm"),
    ("10", "", "10^{10} | 10**10"),
    ("9", "", "9**9**9"),
    ("-0.5", r"\frac{-1}{2} | -\frac12 | \dfrac{1}{-2} | -½ | -1⁄2 | -.5", r"\frac{-1}{-2} | 0.5"),
    ("3.5", r"3\frac{1}{2} | 3 \frac12 | 3 1/2 | 3½ | 7/2", r"31/2 | 3-1/2 | 3,5 | 3(1/2) | 3\frac{x}{2}"),
    ("-3.5", r"-3\frac{1}{2}", ""),
    ("1/3", r"0.\overline{3} | \frac{2}{6}", r"0.333333 | 0.3333333333333333333 | 1/3/2"),
    ("0.001", r"1e-3 | 1E-03 | 10^{-3} | 1 \times 10^{-3} | 1×10⁻³", "1e3 | 0.0010001 | 1e-3.5"),
    ("1.5e-3", "0.0015 | 1.5e-3", "1.5 | 1.5e - 3"),
    ("1e3", "1000 | 1,000 | 1 000 | 1\u202f000 | 1{,}000 | 1 thousand", "1, 000 | 1.000 | 10,00"),
    ("1e-5", "0.00001", "e-5"),
    ("6.022e23", r"6.022 \cdot 10^{23}", "6.022e22 | 602200000000000000000001"),
    ("6.626e-34", r"6.626\times10^{-34}", "0 | 6.627e-34"),
    ("$1,200", r"1200 | \$1,\!200", "1.2 | 200"),
    ("18000000", "18 million", "18"),
    ("Nine and nine.\n#### 18", "18", "9"),
]
NUMBERS_ONLY = [
    ("18", "18m | 18th | 18 eggs a day | She makes $18 a day. | 18 more than Bob | 18元 | #### 18", "9+9"),
    ("18", "7.2 * $2.50 = $18 | 20% of 90 = 18 | 9 eggs * 2 dollars/egg = 18 dollars", "0.18 | 1800%"),
    ("2", "2:00 pm | 2 p.m.", "2:1 | 2:00:30"),
]
MATHS_ONLY = [
    (
        "2,5",
        r"\boxed{2} and \boxed{5} | 5, 2 | x=2 \text{ or } x=5 | \{5,2\} | x = 2, 5",
        "5 | 2,5,7 | (2,5) | 25",
    ),
    ("2,2,3", "3,2,2", "2,3 | 2,3,3"),
    ("12, 180", "180,12 | 12,180", "12180"),
    (r"1 \pm \sqrt{19}", r"1+\sqrt{19}, 1-\sqrt{19} | 1 ± √19", r"1+\sqrt{19}"),
    ("(1,2)", r"\left(1, \frac42\right) | x=1, y=2 | (x,y)=(1,2)", r"\{1,2\} | [1,2] | (2,1) | 2,1 | 1 or 2"),
    (r"\{1,2\}", "2,1", "(1,2)"),
    ("x=1, y=2", "y=2, x=1 | 1, 2", "x=2, y=1 | 2, 1"),
    ("(1,2),(3,4)", "(3,4), (1,2)", "(1,4),(3,2) | (1,2)"),
    (r"(-\infty,1)\cup(2,\infty)", "(2,∞) ∪ (-∞,1)", r"(-\infty,1]\cup(2,\infty) | (2,\infty)"),
    ("x>5", r"5<x | (5,\infty)", r"x \ge 5 | 5 | x<5 | x>5.0000001"),
    (r"x \in [-2,7]", "[-2, 7]", "(-2,7)"),
    ("y=2x+3", "y = 3+2x | 2x+3 | 2x-y+3=0", "y=2x | z=2x+3"),
    ("1<x<2", "(1,2)", r"\{1,2\} | [1,2]"),
    (r"\emptyset", r"\varnothing | ∅ | \{\}", "0"),
    (r"12\text{th}", "12", ""),
    ("x+y=5", "y=5-x", "5"),
    (
        r"\begin{pmatrix}1/2\\3\end{pmatrix}",
        r"\begin{bmatrix} 0.5 \\ 3 \end{bmatrix}",
        r"\begin{pmatrix}1/2&3\end{pmatrix}",
    ),
    ("1+2t", "2t+1", "3 | 1+2s"),
    ("5-2t", "-2t+5", "3"),
    ("2ab", "2ba", "2 | 2a"),
    ("4s", r"s \cdot 4", "4"),
    ("4", r"4 \text{ s} | 2+2", "4s | 4t | 4ab | 4(a) | 4 m n"),
    ("3g", "", "3h"),
    (r"\pi r^2 h", r"h\pi r^2", r"\pi r^2"),
    ("R-r", "-r+R", "r-R | 0"),
    ("x", r"\frac{2x}{2}", "x+10^{-30} | x'"),
    ("xy", "yx", ""),
    ("R", "(R)", "r"),
    (r"5\text{ N}", "5", r"5\text{ J}"),
    (r"\text{east}", r"east | East | \textbf{east}", r"seat | \text{seat} | west | not east | east or west"),
    ("no", "No.", "on"),
    ("ACBD", r"\text{ACBD}", "ABCD"),
    (r"\text{(C)}", "C | (C)", "B | C or D"),
    (r"\text{A,B}", "B, A", "A"),
    ("52_8", r"52_{8} | 52₈ | 52 \text{ base } 8 | 52", "52_3 | 52_9 | 42"),
    ("52", "52_{10}", "52_8 | 50_8+2"),
    ("17", "", r"16 1 | 16\,1 | 16(1) | (16)(1) | (16)1 | {16}{1} | \frac{32}{2}1"),
    ("6", r"2(3) | (2)(3) | 3! | 2\binom{3}{1}", ""),
    ("25", "", "2 5"),
    (r"1.6\times10^{-19}", "q=1.6e-19", r"q=4.8\times10^{-19} | 0"),
    (r"\sqrt2", r"\sqrt{2} \approx 1.414 | 2^{0.5} | √2 \text{ cm}", r"1.414214 | \sqrt2+10^{-20}"),
    (r"\frac12", r"1:2 | 50\%", r"\frac12 \oplus 3 | 0.5000001"),
    (r"10\%", "10 | 0.1 | 10 percent", r"0.1\% | 1000\% | 10^\circ"),
    (r"30^\circ", r"30 | 30° | 30\text{ degrees}", r"30 \text{ radians} | 30\%"),
    (r"15\mbox{ cm}^2", "15 | 15 square centimeters", r"15 \text{ m}^2 | 15 cm | 15 cm^3"),
    (r"5 \text{ km north}", "5 km", "5 km south"),
    (r"n \text{ is even}", "n is even", r"n \text{ is odd} | n"),
    (r"5.4 \text{ cents}", "5.4 | 5.40 cents", r"\$5.40"),
    (r"4:30 \text{ p.m.}", "4:30 | 04:30 PM", r"4:30 am | 2:15 pm | \frac{2}{15}"),
    (r"05\!:\!00", "5:00", "6:00 | 5:30"),
    ("1 : 2", r"2:4 | \frac12", "2:1"),
    ("1:2:3", "1 : 2 : 3", r"1:3:2 | \frac16"),
]
CASES = [
    (name, *case)
    for names, cases in ((SCORERS, EVERYWHERE), (NUMERIC, NUMBERS_ONLY), (SYMBOLIC, MATHS_ONLY))
    for name in names
    for case in cases
]


@pytest.mark.parametrize(("name", "gold", "right", "wrong"), CASES, ids=[f"{c[0]}: {c[1]}" for c in CASES])
def test_an_answer_is_one_value(name, gold, right, wrong):
    assert misjudged(SCORERS[name], gold, right, wrong) == []


@pytest.mark.parametrize("name", SCORERS)
@pytest.mark.parametrize(
    ("question", "gold", "right", "wrong"),
    [
        ("How many dozens of eggs?", "7", r"7 dozen | 7 dozens of eggs | \boxed{7} dozen", "84 | 7 million"),
        ("How many dozens of eggs?", "84", "84", "7 dozen"),
        ("How many eggs?", "84", "7 dozen", "7"),
        ("What is it, in millions?", "18", r"$18 million | 18\text{ million}", "18 billion"),
        ("What does she earn in a week?", "18", "18 dollars in 7 days", "7 or 18"),
        ("What does she earn in 7 days?", "7", "She earns it in 7 days", "18 dollars in 7 days"),
        (
            "Ann has 20 eggs and eats 2.",
            "18",
            "",
            r"\boxed{18}. No wait, it is 20. | \boxed{18} times 2 | The answer is 20 eggs, 18 | "
            r"\boxed{18} = 19 | It is never 18 | not exactly equal to 18 | "
            r"\boxed{18} + \pi | \boxed{18} - (2) | x \geqq \boxed{18} | x \not= \boxed{18} | "
            "\\boxed{18} no wait 19 eggs | 17\n\\boxed{18} | \\boxed{18} and a half",
        ),
    ],
)
def test_the_question_says_what_is_a_unit(name, question, gold, right, wrong):
    assert misjudged(SCORERS[name], gold, right, wrong, question) == []


@pytest.mark.parametrize("name", SCORERS)
def test_no_reply_is_right_for_two_different_golds(name):
    task, rng, credited = SCORERS[name], random.Random(name), 0
    words = [
        "or",
        "and",
        "not",
        "is",
        "dozen",
        "hundred",
        "eggs",
        "in",
        *"-,.=>$}",
        r"\text{",
        "</reasoning>",
    ]
    numbers = ["7", "12", "7", "12", r"\boxed{7}", r"\boxed{12}"]
    for _ in range(400):
        question = rng.choice(["?", "How many dozens in 7 days?"])
        text = rng.choice([" ", " ", "\n"]).join(rng.choices(words + 2 * numbers, k=rng.randint(1, 5)))
        reply = rng.choice([text, f"<answer>{text}</answer>"])
        golds = ["7", "12", "-7", "-12", "84", "144", "700", "1200", "712", "19", "5"]
        right = [gold for gold in golds if task.is_correct(reply, example_of(task, gold, question))]
        assert len(right) <= 1, (question, reply, right)
        credited += len(right)
    assert credited > 40


def spellings(value):
    """Each way of writing a value that has three decimals at most."""
    sign, size = "-" * (value < 0), abs(value)
    (whole, part), thousandths = divmod(size, 1), int(size * 1000)
    decimals = f".{thousandths % 1000:03}"
    yield f"{sign}{whole}{decimals}"
    yield f"{sign}{whole:,}{decimals}"
    yield f"{sign}${whole:,}{decimals}0"
    yield f"{sign}{thousandths}e-3"
    yield f"{sign}{size.numerator}/{size.denominator}"
    yield rf"\frac{{{sign}{size.numerator}}}{{{size.denominator}}}"
    yield rf"{sign}{thousandths} \times 10^{{-3}}"
    yield rf"{sign.replace('-', '−')}{whole}{decimals} \text{{ dollars}}"
    if whole and part:
        yield rf"{sign}{whole}\frac{{{part.numerator}}}{{{part.denominator}}}"


@pytest.mark.parametrize("name", SCORERS)
def test_any_number_is_right_against_itself_and_no_change_of_its_value_is(name):
    task, rng = SCORERS[name], random.Random(name)
    for _ in range(30):
        value = Fraction(
            rng.choice([-1, 1]) * rng.randint(1, 10 ** rng.randint(1, 18)), rng.choice([1, 8, 1000])
        )
        gold = rng.choice(list(spellings(value))[:5])
        changes = [-value, value * 10, value + 1, value + Fraction(1, 1000)]
        wrong = [rng.choice(list(spellings(change))) for change in changes]
        assert misjudged(task, gold, " | ".join(spellings(value)), " | ".join(wrong)) == [], gold


FORMS = [
    *[r"A\sqrt{B}", r"\frac{A\pi}{B}", "A+Bi", "At-B", "Ax^{B}", "(A,B)", "[A,B)", "A, B", "y=Ax+B", "A_{B}"],
    *[r"A\times10^{-B}", r"\frac{A}{2^{B}}", "A:B:1", r"\begin{pmatrix}A\\B\end{pmatrix}", r"A \pm \sqrt{B}"],
]


@pytest.mark.parametrize("form", FORMS)
def test_any_expression_is_right_against_itself_and_no_change_of_its_value_is(form):
    rng = random.Random(form)
    a, b = rng.randint(2, 40), rng.randint(50, 90)
    gold, *changed = (
        form.replace("A", str(first)).replace("B", str(second))
        for first, second in ((a, b), (a + 1, b), (a, b + 1), (b, a + 1))
    )
    assert misjudged(SCORERS["math"], gold, rf"{gold} | $\displaystyle {gold}$.", " | ".join(changed)) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("In 3 years he is 18.", True),
        (r"\[ 9 \times 2 = 18 \text{ m}^2 \]", True),
        (r"So 18.</reasoning><answer>\boxed{}</answer>", True),
        ("Step: \\boxed{9}\n\nSo \\boxed{18}", True),
        ("so 9*2 = 18</reasoning><answer>I do not know</answer>", False),
        (r"\boxed{9} or \boxed{18}", False),
        ("\\boxed{9}\n\nor\n\n\\boxed{18}", False),
        *[
            (f"It is {ending}", False)
            for ending in (r"\sqrt{18}", "not 18", "17 or 18", "18 million", "3/18")
        ],
    ],
)
def test_a_reply_without_tags_is_read_as_strictly(text, expected):
    task = SCORERS["gsm8k"]
    assert task.is_correct(text, example_of(task, "18")) is expected


@pytest.mark.parametrize(
    ("checker", "gold", "right", "wrong"),
    [
        (
            "exact",
            "Paris",
            r"It is \boxed{Paris}.",
            r"London, Rome or \boxed{Paris} | \boxed{Rome} \boxed{Paris} | anything but \boxed{Paris}",
        ),
        (
            "exact",
            "B",
            r"So, \boxed{B}, as shown above.",
            r"A, \boxed{B}, C | A, \boxed{B} | \boxed{B}, C | A \boxed{B} C | A and \boxed{B}",
        ),
        ("json", '{"a": 1}', "", '{"a":2,"a":1}'),
    ],
)
def test_other_checkers_refuse_several_answers(checker, gold, right, wrong):
    assert misjudged(build_task(TaskConfig("custom", checker=checker)), gold, right, wrong) == []


@pytest.mark.parametrize(
    ("solution", "gold"),
    [
        (r"Both $k = \boxed{12}$ and $k = \boxed{18}$ work.", "12, 18"),
        (r"It is $\boxed{15\frac{39}{40}},$ or $\boxed{\frac{639}{40}}$.", r"\frac{639}{40}"),
        ("So $\\boxed{2}$.\n\nAnother way gives $\\boxed{2}$.", "2"),
    ],
)
def test_a_solution_has_every_value_that_it_boxes_as_its_gold(solution, gold):
    assert SCORERS["math"].parse(DataRow({"problem": "?", "solution": solution}, "here")).answer == gold
    assert example_of(SCORERS["math checker"], solution).answer == gold


@pytest.mark.parametrize(("scorer", "field"), [("math", "solution"), ("math checker", "answer")])
def test_a_gold_of_several_boxes_keeps_the_key_that_stored_runs_and_traces_have(scorer, field):
    example = SCORERS[scorer].parse(DataRow({"problem": "?", field: r"\boxed{12} and \boxed{18}"}, "here"))
    assert (example.answer, example.key) == ("12, 18", Example("?", "18").key)


@pytest.mark.parametrize("name", ["gsm8k", "math"])
def test_one_value_is_extracted_in_one_spelling(name):
    task = SCORERS[name]
    answers = ["1200", "1,200.00", r"\boxed{1.2e3}", "2400/2", "0.50", r"\frac13", "-0", "1 or 2"]
    found = [task.extract(f"<answer>{answer}</answer>", example_of(task, "1")) for answer in answers]
    assert found == ["1200"] * 4 + ["0.5", "1/3", "0", "1 or 2"]


@pytest.mark.parametrize("gold", ["€1.200", "$$5", "5$5", "50%", "1e999"])
def test_a_gold_number_in_doubt_is_refused(gold):
    with pytest.raises(InputError, match="here: field 'answer'"):
        example_of(SCORERS["number checker"], gold)
