import pytest

CLEAN = 'sku,name,price,is_active\n007,"Żółw, big\nand old",1.50,false\n'


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        'sep=;\nSKU ; Name;Price;Is Active;\n;;;\n007;"Żółw, big\nand old";1,5;Nein;\n\n',
        'Price list, 2027\n\nname\tsku\tisActive\tprice\n"Żółw, big\nand old"\t 007 \tN\t1.5',
        CLEAN.replace(',"', ', "') + CLEAN,
        CLEAN.replace("is_active", '"Is\nactive"'),
    ],
    ids=["windows", "german-excel", "title-and-tabs", "typed-and-joined", "wrapped"],
)
def test_a_file_as_people_save_it_gives_the_same_rows(goods, content):
    assert goods.load(content).returncode == 0
    assert goods.rows("sku, name, price, is_active") == [("007", "Żółw, big\nand old", 1.5, 0)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("cp1250"), "--encoding cp1252"),
        (CLEAN.encode("utf-16"), "--encoding utf-16"),
        ("sku,name\n1,a\0\n", "goods.csv:2: The line has a NUL"),
        ("", "is empty"),
        ("007,Turtle\n", "no header with sku"),
        ("sku,name,Name\n", "has 'name' twice"),
        ('sku,name\n1,"open\n2,b\n', "goods.csv:2: unexpected end of data. A quote is not closed"),
        ("sku,name\n" + "x" * 5_000_000, "goods.csv:2: The line passes 4 MiB"),
    ],
    ids=["ansi", "utf-16", "nul", "empty", "headless", "twice", "quote", "long"],
)
def test_an_unreadable_file_names_the_cause_and_stores_nothing(goods, content, cause):
    finished = goods.load(content)

    assert (finished.returncode, cause in finished.stderr, goods.rows()) == (1, True, [])


def test_options_settle_what_is_ambiguous(goods):
    content = 'sku,name,qty,released_on\n1,ż,"1,234",03/04/2026\n'.encode("cp1250")
    flags = ["--encoding", "cp1250"]

    assert "goods.csv:2: qty: '1,234' may have" in goods.load(content, *flags).stderr
    goods.load(content, *flags, "--decimal", ".", "--date-order", "dmy")

    assert goods.rows("name, qty, released_on") == [("ż", 1234, "2026-04-03")]


def test_json_lines_keep_their_types_and_their_bad_lines_can_be_fixed(goods):
    source, rejects = goods.rig.folder / "goods.jsonl", goods.rig.folder / "rejects.jsonl"
    source.write_text(
        '{"sku": 7, "name": "a", "price": 1.25, "isActive": false}\n\n{"sku": "7", "qty": 3}\n'
        '{"sku": "8", "name": "b", "qty": "many"}\n[1]\n{"sku": \n'
    )

    finished = goods.load("", "--file", source, "--rejects", rejects)
    assert "5 read, 2 stored, 3 rejected" in finished.stdout
    assert "goods.jsonl:6: it is not JSON" in finished.stderr
    rejects.write_text(rejects.read_text().splitlines()[0].replace('"many"', "2"))
    goods.load("", "--file", rejects)

    assert goods.rows("sku, price, qty, is_active") == [("7", 1.25, 3, 0), ("8", None, 2, 1)]
