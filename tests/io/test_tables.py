import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lsm.errors import InputError
from lsm.io.outputs import write_table
from lsm.io.tables import TableFormat, read_table

CLEAN = "id,größe,b\n007,1.5,-2\nNA,,3000\nc,0.25,4\n"
VALUES = [[1.5, -2], [np.nan, 3000], [0.25, 4]]


def read(content, name="t.csv", **layout):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(name, "--data.path", TableFormat(**layout), ["id"])


def assert_clean(table):
    assert table.text(table.require("id", "")).tolist() == ["007", "NA", "c"]
    np.testing.assert_array_equal(table.numbers([table.require(name, "") for name in ("größe", "b")]), VALUES)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n") + ",,\n  \n",
        "My experiment\n\n" + CLEAN,
        "My experiment,,\n,,\n" + CLEAN,
        CLEAN.replace(",,", ",N/A,"),
        CLEAN.replace("id,größe,b", "ID , Größe,B"),
        CLEAN.replace("-2", "\N{MINUS SIGN}2"),
        ",id,größe,b\n0,007,1.5,-2\n1,NA,,3000\n2,c,0.25,4\n",
        "id größe   b\n007 1.5  -2\n NA NA 3000\nc 0.25 4\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(content):
    assert_clean(read(content))


def test_other_formats_and_awkward_names():
    pytest.importorskip("openpyxl")
    frame = pd.DataFrame(VALUES, columns=["größe", "b"]).assign(id=["007", "NA", "c"])
    frame.to_parquet("t.parquet")
    frame.to_excel("t.xlsx", index=False, startrow=2)

    assert_clean(read(gzip.compress(CLEAN.encode()), "t[1].CSV.gz"))
    for source in ("t.parquet", "t.xlsx", frame, frame.set_index("id")):
        assert_clean(read_table(source, "--data.path", TableFormat(), ["id"]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "t.csv is empty"),
        ("id,b\nx,1\ny,2\nTotal,3\n", "line 4 is labelled 'Total'"),
        ("a,b\n", "no rows of data"),
        ("a,a\n1,2\n", "2 columns named 'a'"),
        ("a,b\n1,2\n\n3,oops\n", "line 4, column 'b' holds 'oops'"),
        ("a,b\n1,inf\n", "line 2, column 'b' is infinite"),
        ("a,b,c\n1,2,3\n4,5\n", "line 3 has 2 cells"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "line 4 has 3 cells"),
        ("1.5,2.5\n3,4\n", "--data.header_row"),
        ("a;b\n1,234;2\n", "--data.decimal"),
        ("a;b\n1,5;1.234\n", "has a point"),
    ],
)
def test_a_doubtful_file_is_refused_by_place(content, message):
    with pytest.raises(InputError, match=message):
        (table := read(content)).numbers(table.columns)


@pytest.mark.parametrize(
    ("content", "layout", "values"),
    [
        ("a;b\n1,234;2\n", {"decimal": ","}, [[1.234, 2]]),
        ("a;b\n1,234;2\n", {"decimal": "."}, [[1234, 2]]),
        ("400,450\n3,4\n", {"header_row": 1}, [[3, 4]]),
        ("400,450\n3,4\n", {"header_row": 0}, [[400, 450], [3, 4]]),
        ("a:b\n3:4\n", {"separator": ":"}, [[3, 4]]),
    ],
)
def test_an_option_settles_the_doubt(content, layout, values):
    table = read(content, **layout)

    assert table.numbers(table.columns).tolist() == values


def test_a_stated_encoding_is_used():
    assert read("名前,値\n1,2\n".encode("shift_jis"), encoding="shift_jis").columns == ["名前", "値"]


def test_written_text_is_never_a_formula():
    write_table(pd.DataFrame({"=name": ["=1+1", "@x", "-3", "東京"], "value": [-1.5, 2, 3, 4]}), Path("out.csv"))

    assert Path("out.csv").read_text("utf-8").split() == ["'=name,value", "'=1+1,-1.5", "'@x,2.0", "-3,3.0", "東京,4.0"]


def test_a_point_far_down_a_table_of_decimal_commas_is_refused():
    Path("table.csv").write_text("a;b\n" + "1,5;2,25\n" * 60 + "1.500;2,5\n")

    with pytest.raises(InputError, match="line 62, column 'a' has a point"):
        read_table("table.csv", "", TableFormat()).numbers(["a", "b"])


def test_a_row_of_dashes_under_the_header_is_not_taken_for_a_sample():
    Path("table.csv").write_text("id,a,b\n-,-,-\nx,1,2\ny,3,4\n")

    with pytest.raises(InputError, match="line 2 has dashes"):
        read_table("table.csv", "", TableFormat())
