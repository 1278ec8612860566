from askvit.report.tables import Table

WIDE_TABLE = Table(["Model", "A, direct", "A, transfer", "Clean", "B, direct"], [["m", "1", "2", "3", "4"]], "")


def make_table(cell):
    return Table(["Model"], [[cell]], "")


def test_markdown_splits_wide_table_by_column_suffix():
    subtables = [block.splitlines()[::2] for block in WIDE_TABLE.markdown().split("\n\n")[:3]]

    assert subtables == [
        ["| Model | Clean |", "| m | 3 |"],
        ["| Direct | A | B |", "| m | 1 | 4 |"],
        ["| Transfer | A |", "| m | 2 |"],
    ]


def test_latex_splits_wide_table_by_column_suffix():
    latex = WIDE_TABLE.latex()

    assert "{lll}" in latex
    assert "Direct & A & B" in latex


def test_csv_does_not_split_wide_table():
    assert WIDE_TABLE.csv().splitlines()[1:] == ["m,1,2,3,4"]


def test_csv_escapes_formula():
    assert make_table("=1+1").csv().splitlines()[1] == "'=1+1"


def test_markdown_escapes_markup():
    markdown = make_table("a|b <i>_c_\n[d](e) ask_vit").markdown()

    assert markdown.splitlines()[2] == r"| a\|b \<i\>\_c\_ \[d\](e) ask_vit |"


def test_markdown_escapes_only_ampersands_that_start_an_entity():
    assert make_table("C&W &lt;").markdown().splitlines()[2] == r"| C&W \&lt; |"


def test_latex_escapes_commands():
    assert r"\textbackslash{}input\{x\} 5\% a\_b \\" in make_table(r"\input{x} 5% a_b").latex()


def test_latex_breaks_long_title_into_lines():
    table = Table(["Linf 8/255: pgd_10"], [["1"]], "", max_title_width=12)

    assert r"\shortstack[l]{Linf 8/255: \\ pgd\_10} \\" in table.latex()
