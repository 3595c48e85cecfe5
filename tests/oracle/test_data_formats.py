"""Encodings, archives, workbooks and Arrow files as other programs write them, and which files of a folder are read."""

import bz2
import csv
import datetime
import gzip
import io
import itertools
import json
import lzma
import random
import shutil
import tarfile
import zipfile

import openpyxl
import program
import pytest
import xlsxwriter
from tiny_models import records, write_jsonl

ROWS = [*records(5), {"instruction": 'Say "größer", 😀; not', "output": "größer\n\tthan 1,5"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path_factory):
    """The records of a data set, as `dataset split` writes them. What it said is then in read.said."""

    def records_of(dataset, **flags):
        output = tmp_path_factory.mktemp("records")
        done = program.run("dataset", "split", dataset=dataset, valid="0", output=output, **flags)
        assert done.returncode == 0, done.stderr
        records_of.said = done.stderr
        return [json.loads(line) for line in (output / "train.jsonl").read_text().split("\n")[:-1]]

    return records_of


def refused(dataset, status=2, **flags):
    return program.refusal("dataset", "validate", dataset=dataset, status=status, **flags)["message"]


def table_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def zstd(data):
    import pyarrow as pa

    return pa.compress(data, "zstd", asbytes=True)


def write_workbook(path, sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in [list(rows[0]), *(list(row.values()) for row in rows)] if isinstance(rows[0], dict) else rows:
            sheet.append(row)
    book.save(path)
    return path


def with_part(workbook, name, pieces):
    """Replaces one file in a workbook's zip."""
    with zipfile.ZipFile(workbook) as old:
        parts = {own: old.read(own) for own in old.namelist() if own != name}
    with zipfile.ZipFile(workbook, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new:
        for own, content in parts.items():
            new.writestr(own, content)
        with new.open(name, "w") as part:
            part.writelines(pieces)
    return workbook


def test_encodings(read, tmp_path):
    texts = {"a.jsonl": LINES, "a.csv": table_text(ROWS), "a.txt": table_text(ROWS, delimiter="\t"), "b.txt": LINES}
    for (name, text), encoding in itertools.product(texts.items(), ["utf-16-le", "utf-16-be", "utf-32-le"]):
        (tmp_path / name).write_bytes(("\ufeff" + text).encode(encoding))
        assert read(tmp_path / name) == ROWS, (name, encoding)
    for encoding, word in [("cp1252", "größer €"), ("shift_jis", "表示"), ("gbk", "你好"), ("utf-16-le", "é")]:
        rows = [{"question": "a", "answer": word}]
        (tmp_path / "a.csv").write_bytes(table_text(rows).encode(encoding))
        assert "--encoding" in refused(tmp_path / "a.csv")
        assert read(tmp_path / "a.csv", encoding=encoding) == rows


@pytest.mark.parametrize(
    ("extension", "compress"), [("gz", gzip.compress), ("zst", zstd), ("xz", lzma.compress), ("bz2", bz2.compress)]
)
def test_compressed_files(read, tmp_path, extension, compress):
    for name, text in [("a.jsonl", LINES.encode()), ("a.CSV", table_text(ROWS).encode("utf-16"))]:
        path = tmp_path / f"{name}.{extension}"
        path.write_bytes(compress(text[:40]) + compress(text[40:]))
        assert read(path) == ROWS
    # Any part of this prose would pass for whole.
    whole = compress(random.Random(0).randbytes(200_000).hex("\n", 20).encode())
    path = tmp_path / f"a.txt.{extension}"
    for length in (20, len(whole) // 2, len(whole) - 3):
        path.write_bytes(whole[:length])
        assert "cannot be unpacked" in refused(path), length


def test_a_changed_byte_in_a_gzip_file_is_found(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"Some text.\n", compresslevel=0).replace(b"text", b"test"))
    assert "cannot be unpacked" in refused(tmp_path / "a.txt.gz")


def test_an_archive_is_a_folder(read, tmp_path):
    write_jsonl(tmp_path / "rest.jsonl", ROWS[2:])
    (tmp_path / "sét/train").mkdir(parents=True)
    (tmp_path / "sét/train/1.csv").write_text(table_text(ROWS[:2]))
    (tmp_path / "sét/train/2.jsonl.gz").write_bytes(gzip.compress((tmp_path / "rest.jsonl").read_bytes()))
    (tmp_path / "sét/train/._1.csv").write_bytes(b"\0\5\x16\7")
    (tmp_path / "sét/test.jsonl").write_text('{"text": "a"}\n{"txet": "b"}')
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted((tmp_path / "sét").rglob("*")):
            archive.write(path, path.relative_to(tmp_path))
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "sét", "./sét")
    for path in (tmp_path / "a.zip", tmp_path / "a.tar.gz"):
        assert read(path) == ROWS
        assert "left out: sét/test.jsonl" in read.said
        assert f"{path}/sét/test.jsonl line 2: " in refused(path, split="test")
        (tmp_path / f"in-{path.suffix[1:]}").mkdir()
        assert read(shutil.copy(path, tmp_path / f"in-{path.suffix[1:]}").rpartition("/")[0]) == ROWS
        path.write_bytes(path.read_bytes()[:-6])
        assert "cannot be unpacked" in refused(path)


@pytest.mark.parametrize("options", [{}, {"constant_memory": True, "date_1904": True}])
def test_a_cell_is_what_a_person_sees(read, tmp_path, options):
    book = xlsxwriter.Workbook(tmp_path / "a.xlsx", options)
    sheet = book.add_worksheet()
    shown_as = lambda code: book.add_format({"num_format": code})  # noqa: E731
    moment = datetime.datetime(2026, 1, 5, 9, 30)
    cells = [
        ("4", sheet.write_number, 4.0),
        ("0.3", sheet.write_number, 0.1 + 0.2),
        ("12345678901", sheet.write_number, 12345678901),
        ("25%", sheet.write_number, 0.25, shown_as(9)),
        ("2026-01-05", sheet.write_datetime, moment.date(), shown_as(14)),
        ("2026-01-05 09:30", sheet.write_datetime, moment, shown_as("dd.mm.yyyy hh:mm")),
        ("FALSE", sheet.write_boolean, False),
        (" a\nb <&> _x000D_ ", sheet.write_string, " a\r\nb <&> _x000D_ "),
        ("Some bold text", sheet.write_rich_string, "Some ", book.add_format({"bold": True}), "bold", " text"),
        ("ab", sheet.write_formula, '="a"&"b"', None, "ab"),
        ("3", sheet.write_formula, "=1+2", None, 3),
    ]
    sheet.write(0, 0, "Answers, checked")
    sheet.write_row(2, 1, ["Question", "Answer "])
    for row, (_, write, *arguments) in enumerate(cells, 3):
        sheet.write(row, 1, "q")
        write(row, 2, *arguments)
    book.close()
    assert read(tmp_path / "a.xlsx") == [{"Question": "q", "Answer": cell[0]} for cell in cells]


def test_cells_as_other_programs_store_them(read, tmp_path):
    cells = [
        '<x:c t="inlineStr"><x:is><x:t>text</x:t></x:is></x:c>',
        '<x:c t="inlineStr"><x:v>1.0</x:v><x:is><x:t>1.</x:t></x:is></x:c>',
        '<x:c t="inlineStr"><x:is><x:t>東京</x:t><x:rPh><x:t>トウキョウ</x:t></x:rPh></x:is></x:c>',
        '<x:c t="d"><x:v>2026-01-05T09:30:00</x:v></x:c>',
    ]
    rows = "".join(f"<x:row>{cell}</x:row>" for cell in cells)
    sheet = f'<x:worksheet xmlns:x="urn:sheet"><x:sheetData>{rows}</x:sheetData></x:worksheet>'
    with_part(write_workbook(tmp_path / "a.xlsx", {"Data": ROWS}), "xl/worksheets/sheet1.xml", [sheet.encode()])
    assert [row["text"] for row in read(tmp_path / "a.xlsx")] == ["1.", "東京", "2026-01-05 09:30:00"]


def test_merged_cells_and_cells_without_a_value(read, tmp_path):
    rows = [["system", "prompt", "completion", "note"], ["Be brief", "a", "b", "#N/A"], [None, "c", "d"]]
    book = openpyxl.load_workbook(write_workbook(tmp_path / "a.xlsx", {"Data": [*rows, [None, "e", "f"]]}))
    book.active.merge_cells("A2:A3")
    book.active.append([None, "g", "=1+2"])
    book.active.append([None, "h", "#DIV/0!"])
    book.save(tmp_path / "a.xlsx")
    message = refused(tmp_path / "a.xlsx")
    assert "a.xlsx row 5: 'completion' is a formula without a saved value" in message
    assert "a.xlsx row 6: 'completion' is the error #DIV/0!" in message
    assert [row["system"] for row in read(tmp_path / "a.xlsx", skip_bad_records=True)] == ["Be brief", "Be brief", None]
    assert "2 bad records were skipped" in read.said


def test_no_sheet_is_dropped_without_a_word(read, tmp_path):
    sheets = {"Notes": [["Context"], ["By us"]], "May": ROWS[:2], "Old": ROWS, "June": ROWS[2:], "Test": ROWS[:1]}
    book = openpyxl.load_workbook(write_workbook(tmp_path / "a.xlsx", sheets))
    book["Old"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == ROWS
    for left_out in ("left out: Test", "a.xlsx/Notes is left out", "a.xlsx/Old is left out"):
        assert left_out in read.said
    assert read(tmp_path / "a.xlsx", split="june") == ROWS[2:]
    write_workbook(tmp_path / "b.xlsx", {"May": ROWS, "June": [["instruction", "output"], ["a"]]})
    assert "b.xlsx/June row 2: " in refused(tmp_path / "b.xlsx")


def test_a_damaged_workbook_is_refused(tmp_path):
    whole = write_workbook(tmp_path / "a.xlsx", {"Data": ROWS}).read_bytes()
    with_part(tmp_path / "a.xlsx", "xl/worksheets/sheet1.xml", [b"<worksheet><sheetData><row>"])
    for damaged in [(tmp_path / "a.xlsx").read_bytes(), whole[:-30], b"", b"instruction,output\na,b\n"]:
        (tmp_path / "a.xlsx").write_bytes(damaged)
        assert "damaged" in refused(tmp_path / "a.xlsx")
    (tmp_path / "a.xls").write_bytes(whole)
    assert "save it as .xlsx" in refused(tmp_path / "a.xls")


def test_what_unpacks_to_too_much_is_refused_within_the_limit(tiny, tmp_path):
    megabyte = b"lorem ipsum dol " * 65536
    (tmp_path / "a.jsonl.gz").write_bytes(
        gzip.compress(b'{"text": "') + gzip.compress(megabyte) * 60 + gzip.compress(b'"}')
    )
    book = xlsxwriter.Workbook(tmp_path / "a.xlsx")
    book.add_worksheet().write(0, 0, "text")
    book.close()
    with_part(tmp_path / "a.xlsx", "xl/sharedStrings.xml", [b"<sst>", *[b"<si><t>%b</t></si>" % megabyte] * 120])
    job = {"model": tiny("llama"), "device": "cpu", "max_memory": "200MiB", "output": tmp_path / "out"}
    for name, cause in [("a.jsonl.gz", "line 1: a record of 60.0 MiB takes about 360.0 MiB"), ("a.xlsx", "its cells")]:
        assert cause in program.refusal("pretrain", **job, dataset=tmp_path / name, status=3)["message"]
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(megabyte) * 20_000)
    assert "larger than 64.0 MiB" in refused(tmp_path / "b.txt.gz")


def test_folders_of_the_datasets_library(read, tmp_path):
    import datasets

    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
    chats = [{"messages": [{"role": "user", "content": str(n)}, call], "score": n / 10} for n in range(2500)]
    datasets.Dataset.from_list(chats).save_to_disk(tmp_path / "one", num_shards=2)
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"score": 0.0})
    assert list((tmp_path / "one").glob("cache-*"))
    assert read(tmp_path / "one") == chats

    mixed = [{"text": "a", "tools": [{"x": 1}, {"x": "b"}]}]
    features = datasets.Features({"text": datasets.Value("string"), "tools": datasets.List(datasets.Json())})
    parts = {"train": ROWS[:3], "validation": ROWS[3:], "extra": ROWS}
    saved = {name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}
    datasets.DatasetDict(saved).save_to_disk(tmp_path / "all")
    datasets.Dataset.from_list(mixed, features).save_to_disk(tmp_path / "mixed")
    assert read(tmp_path / "mixed") == mixed
    assert [read(tmp_path / "all", split=name) for name in (None, "valid", "extra")] == list(parts.values())
    assert read(tmp_path / "all", stage="pretrain") == parts["train"]

    [file] = (tmp_path / "all/train").glob("*.arrow")
    whole = file.read_bytes()
    for damaged in [b"", whole[:-8], whole[:-20], b"instruction,output\na,b\n"]:
        file.write_bytes(damaged)
        assert "cannot be read as Arrow" in refused(tmp_path / "all")


def test_arrow_and_parquet_give_the_same_values(read, tmp_path):
    import pyarrow as pa
    import pyarrow.feather
    import pyarrow.parquet

    columns = {
        "text": (pa.large_string(), ["NaN", "b"], ["NaN", "b"]),
        "score": (pa.float64(), [float("nan"), 0.1], [None, 0.1]),
        "scores": (pa.list_(pa.float32()), [[float("-inf"), 0.5], []], [[None, 0.5], []]),
        "kind": (pa.dictionary(pa.int8(), pa.string()), ["x", None], ["x", None]),
        "flag": (pa.bool_(), [True, False], [True, False]),
        "day": (pa.date32(), [datetime.date(1969, 1, 5), None], ["1969-01-05", None]),
        "at": (pa.timestamp("us"), [datetime.datetime(1969, 1, 5, 9, 30), None], ["1969-01-05 09:30:00", None]),
        "pair": (pa.list_(pa.int16(), 2), [[1, -2], [3, 4]], [[1, -2], [3, 4]]),
        "by": (pa.map_(pa.string(), pa.uint64()), [[("a", 2**63)], []], [{"a": 2**63}, {}]),
        "picture": (pa.binary(), [b"\xff\0a", None], ["\\xFF\\x00a", None]),
    }
    table = pa.table({name: pa.array(values, kind) for name, (kind, values, _) in columns.items()})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    pyarrow.feather.write_feather(table, tmp_path / "a.arrow", compression="uncompressed", chunksize=1)
    expected = [{key: own[2][row] for key, own in columns.items()} for row in (0, 1)]
    assert read(tmp_path / "a.parquet") == read(tmp_path / "a.arrow") == expected
    for codec in ("lz4", "zstd"):
        pyarrow.feather.write_feather(table.select(["text"]), tmp_path / "a.feather", compression=codec)
        assert read(tmp_path / "a.feather") == [{"text": "NaN"}, {"text": "b"}]
        # nanoarrow does not unpack a dictionary.
        pyarrow.feather.write_feather(table, tmp_path / "a.feather", compression=codec)
        assert "cannot be read as Arrow" in refused(tmp_path / "a.feather")


def test_a_folder_says_what_it_leaves_out(read, tmp_path):
    for name, rows in {"driver-training": ROWS[:1], "february": ROWS[1:3], "test": ROWS}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    write_workbook(tmp_path / "january.xlsx", {"Data": ROWS[3:]})
    for name in ("README.md", "~$january.xlsx", ".DS_Store", "load.py"):
        (tmp_path / name).write_text("x")
    assert read(tmp_path) == ROWS
    assert "left out: README.md, load.py, test.jsonl\n" in read.said


def test_data_beside_a_tokenizer_is_read(read, tmp_path):
    (tmp_path / "shards").mkdir()
    write_jsonl(tmp_path / "shards/0.jsonl", ROWS)
    (tmp_path / "tokenizer.json").write_text("{}")
    assert read(tmp_path) == ROWS
    assert "left out: tokenizer.json (results)" in read.said


def test_data_sets_are_joined_with_their_validation_splits(tiny, read, tmp_path):
    for name, rows in {"a/train": ROWS[:2], "a/valid": ROWS[:1], "b/train": ROWS[2:4], "b/dev": ROWS[1:3]}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    joined = [tmp_path / "a", tmp_path / "b", write_jsonl(tmp_path / "c.jsonl", ROWS[4:])]
    assert read(joined) == ROWS
    job = {"model": tiny("qwen3"), "device": "cpu", "max_steps": 1}
    clean = {
        "dataset": write_jsonl(tmp_path / "d.jsonl", ROWS),
        "eval_dataset": write_jsonl(tmp_path / "e.jsonl", ROWS[:3]),
    }
    losses = [
        program.result("train", **job, **data, output=tmp_path / f"run{n}")["eval_loss"]
        for n, data in enumerate([clean, {"dataset": joined}, {"dataset": joined, "eval_split": "valid"}])
    ]
    assert len(set(losses)) == 1


@pytest.mark.parametrize("stage", ["train", "pretrain"])
@pytest.mark.parametrize("output", ["run", "."])
def test_a_run_never_reads_its_own_output(tiny, tmp_path, stage, output):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "hello world. " * 9}] * 8)
    job = {"model": tiny("llama"), "device": "cpu", "dataset": tmp_path, "max_seq_len": 32, "lr_schedule": "constant"}
    for steps in (1, 2):
        own = {"output": tmp_path / output, "log_metrics": tmp_path / output / "copy.jsonl"}
        assert program.result(stage, **job, **own, resume=True, max_steps=steps)["steps"] == steps
    own["log_metrics"].unlink()
    assert program.result("dataset", "validate", dataset=tmp_path, stage=stage)["records"] == 8


def test_split_keeps_every_field_and_deletes_nothing(tmp_path):
    rows = [{"Question": f"q{n}", "Answer": "a", "Source": "s"} for n in range(10)]
    (tmp_path / "a.csv").write_text(table_text(rows))
    job = {"dataset": tmp_path / "a.csv", "output": tmp_path / "parts"}
    program.result("dataset", "split", **job, test=2)
    before = {path.name: path.read_text() for path in job["output"].iterdir()}
    assert sorted((json.loads(line) for text in before.values() for line in text.splitlines()), key=str) == rows
    flags = {"prompt_column": "Question", "response_column": "Answer"}
    assert program.result("dataset", "validate", dataset=job["output"], **flags)["records"] == 7
    assert "test.jsonl would pass for a part" in program.refusal("dataset", "split", **job, overwrite=True)["message"]
    assert {path.name: path.read_text() for path in job["output"].iterdir()} == before
    assert program.result("dataset", "split", **job, test=1, overwrite=True)["train"] == 8
